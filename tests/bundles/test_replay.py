import errno
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from parity import arrays
from parity.backends.sim.backend import sim
from parity.bundles.folder import Bundle, write
from parity.bundles.recording import planned
from parity.bundles.records import StoredCall, pack, unpack
from parity.bundles.replay import plan_recorded
from parity.calls import reference
from parity.calls.truth import NoAnswer
from parity.cases.samples import Array, Sample
from parity.checks.base import execute
from parity.checks.ops import check as checks
from parity.checks.ops.plan import plan_ops
from parity.checks.selection import Selection
from parity.errors import Damaged, ParityError, Unsupported, UsageError
from parity.runner.pool import WorkerPool
from parity.settings import Settings

KEY = "tanh-eager-float32"


@pytest.fixture
def copy(bundle, tmp_path):
    return Bundle.open(shutil.copytree(bundle.folder, tmp_path / "copy"))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-9] ^= 1
    file.write_bytes(data)


def test_the_results_are_those_of_a_plain_run_with_no_reference_and_no_truth_computed(pool, bundle, monkeypatch):
    settings = bundle.completing({"bundle": str(bundle.folder)})
    selection = Selection(settings, [sim(settings, faults="tanh_grad@float32:scale,factor=1.001")])

    def summary(plan, pool):
        results = (execute(check, pool) for check in plan(selection))
        return {
            result.id: (result.verdict, result.ratio, result.mismatches, result.details.get("samples"))
            for result in results
        }

    plain = summary(plan_ops, pool)
    assert {verdict for verdict, *_ in plain.values()} == {"pass", "fail", "inherited"}
    real = reference.expect

    def expect(op, sample, *rest):  # only the diagnosis of the wrong gradient looks at the forward result
        assert (op.name, sample.dtype, sample.upstream) == ("tanh", "float32", None)
        return real(op, sample, *rest)

    monkeypatch.setattr(reference, "expect", expect)
    monkeypatch.setattr(checks, "samples", None)
    monkeypatch.setattr(pool, "settings", settings)
    monkeypatch.setattr(pool, "reference", None)
    assert summary(plan_recorded, pool) == plain


def test_whatever_needs_the_reference_is_unsupported(bundle):
    with WorkerPool(Settings(bundle=bundle.folder)) as pool, pytest.raises(Unsupported, match="from a bundle"):
        pool.reference().call("os:getpid")


def test_a_check_that_was_not_recorded_is_never_a_pass(pool, bundle):
    settings = Settings(bundle=bundle.folder, ops=("exp", "tanh"), precisions=("float32",), modes=("eager",))
    selection = Selection(settings, [sim(settings, faults="")])
    found = execute(plan_recorded(selection)[0], pool)
    assert (found.verdict, found.message) == ("unsupported", "the bundle does not hold exp-eager-float32")
    with pytest.raises(UsageError, match="holds none of the selected checks"):
        plan_recorded(replace(selection, settings=replace(settings, ops=("exp",))))
    with pytest.raises(UsageError, match="recorded with seed 0, not 5"):
        bundle.completing({"seed": "5"})


def test_every_sort_of_argument_survives():
    z = np.array([1 - 2j, complex(math.inf, 0)])
    args = (Array(z, True, "sliced"), [(slice(1, None), ...)], -math.inf, 2j, np.int32(3), np.zeros((0, 2), bool))
    described, tensors = pack([StoredCall(Sample("a/b", "complex128", args, {"tensor": None}), NoAnswer.UNDEFINED, {})])
    (back,) = unpack(json.loads(json.dumps(described, allow_nan=False)), arrays.decode(arrays.encode(tensors)))
    assert repr((back.sample.args, back.sample.kwargs)) == repr((args, {"tensor": None}))
    assert back.expected is NoAnswer.UNDEFINED


def test_damage_is_named(copy):
    flip_a_bit(copy.folder / f"{KEY}.json")
    with pytest.raises(Damaged, match=f"{KEY}.json does not match its checksum"):
        copy.read(KEY)
    (copy.folder / f"{KEY}.safetensors").write_bytes(b"cut")
    with pytest.raises(Damaged, match="has 3 bytes"):
        copy.require_whole(KEY)
    manifest = copy.folder / "bundle.json"
    text = manifest.read_text()
    for damaged in (text[:200], "[]", text.replace('"seed": 0', '"seed": 1')):
        manifest.write_text(damaged)
        with pytest.raises(Damaged, match="does not match its checksum"):
            Bundle.open(copy.folder)
    manifest.write_text(text.replace('"format": 2', '"format": 3'))
    with pytest.raises(UsageError, match="has format 3, not 1 or 2"):
        Bundle.open(copy.folder)


def test_a_run_takes_the_recorded_options_and_ends_at_damage(project, copy):
    flip_a_bit(copy.folder / f"{KEY}.safetensors")
    ran = project.parity("run", "-m", "sim", "--parity-bundle", copy.folder, "--parity-report", "report")
    assert ran.returncode == 4, ran.stdout
    assert f"is damaged: {KEY}.safetensors does not match its checksum" in ran.stdout
    assert "a bundle holds op checks only" in ran.stdout
    assert {(result["kind"], result["name"]) for result in project.results()} <= {("op", "relu")}
    assert "2 passed, 2 xfailed" in ran.stdout and "1 failed" in ran.stdout  # relu's, and then the damage


def test_a_full_disk_leaves_the_earlier_bundle(copy, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    settings = Settings(ops=("tanh",))
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(ParityError, match=r"cannot write the bundle .*No space left"):
        write(copy.folder, settings, "3", [(planned(settings)[0], [])])
    assert Bundle.open(copy.folder).read(KEY) and list(copy.folder.parent.iterdir()) == [copy.folder]


def test_only_a_bundle_is_ever_replaced(copy):
    (copy.folder / "mine.txt").write_text("")
    with pytest.raises(UsageError, match=r"holds mine\.txt"):
        write(copy.folder, Settings(), "3", [])
    (copy.folder / "mine.txt").unlink()
    assert write(copy.folder, Settings(), "3", []).checks == {}
