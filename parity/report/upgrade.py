"""Results of earlier releases, in whose reports a mismatch does not say in which way it went wrong."""

from __future__ import annotations

from typing import Any

from parity.protocol.requests import gist

Entry = dict[str, Any]
_BY_NOTE = {"shape ": "shape", "dtype ": "dtype"}


def upgraded(result: Entry) -> Entry:
    if "left_out" in result:
        return result
    details = result.get("details", {})
    mismatches = [{**mismatch, "failure": _failure(mismatch)} for mismatch in result.get("mismatches", [])]
    verdict = details.get("listed_verdict", result["verdict"])
    if verdict in ("fail", "crash", "timeout") and not mismatches:
        mismatches = [_of_whole_check(result, verdict)]
    known = result["verdict"] == "known"
    mismatches = [{**mismatch, "known": known} for mismatch in mismatches]
    return {**result, "mismatches": mismatches, "left_out": details.get("left_out", "")}


def _failure(mismatch: Entry) -> str:
    note = mismatch.get("note", "")
    if mismatch["tensor"] == "call":
        return "exception" if note.startswith("raised ") else "crash"
    if mismatch["tensor"] == "outputs":
        return "shape"
    return next((failure for start, failure in _BY_NOTE.items() if note.startswith(start)), "value")


def _of_whole_check(result: Entry, verdict: str) -> Entry:
    details, note = result.get("details", {}), result.get("message", "")
    failure = verdict if verdict != "fail" else "bad_line" if "left_out" in details else "exception"
    if lenient := details.get("lenient_verdict"):
        failure = "unsupported" if lenient == "unsupported" else "fallback"
    elif "traceback" in details:
        note = f"raised {gist(*note.partition(': ')[::2])}"
    return {"tensor": "", "error": "inf", "budget": 0, "note": note, "failure": failure, "kernel": result.get("kernel")}
