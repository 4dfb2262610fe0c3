"""`report.json`: the stored form of a run."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.errors import UsageError
from parity.result import Result

FORMAT = 1


@dataclass
class Report:
    environment: dict[str, Any]
    results: list[Result]

    @classmethod
    def load(cls, where: Path) -> Report:
        """From a report's folder, or its `report.json`."""
        file = where / "report.json" if where.is_dir() else where
        try:
            document = json.loads(file.read_text(encoding="utf-8-sig"))
            if document["format"] != FORMAT:
                raise UsageError(f"{file} is in format {document['format']!r}; this paddle-parity reads {FORMAT}")
            return cls(dict(document["environment"]), [Result.from_json(entry) for entry in document["results"]])
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{file} is damaged, or is not a report ({type(error).__name__}: {error})") from None

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        results = ",\n".join(json.dumps(result.to_json()) for result in self.results)  # a line each, for grep and diff
        text = f'{{"format": {FORMAT}, "environment": {json.dumps(self.environment)}, "results": [\n{results}\n]}}\n'
        draft = folder / "report.json.part"  # a full disk must not cost the report that is already there
        draft.write_text(text, encoding="utf-8")
        draft.replace(folder / "report.json")
