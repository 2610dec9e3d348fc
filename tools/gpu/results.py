"""The files that tools/gpu-run leaves: results.json, report.md and log.txt."""

import json
import threading
from dataclasses import asdict
from pathlib import Path

from tools.gpu.checks import Outcome


class Results:
    """Every outcome is on the disk as soon as it is known. Any thread may add one."""

    def __init__(self, folder: Path, machine: str, is_rehearsal: bool) -> None:
        self._folder, self._machine, self._is_rehearsal = folder, machine, is_rehearsal
        self._outcomes: list[Outcome] = []
        self._lock = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "log.txt").write_text("")
        self._save()

    def add(self, outcome: Outcome, printed: str) -> None:
        with self._lock:
            self._outcomes.append(outcome)
            with (self._folder / "log.txt").open("a", encoding="utf-8") as log:
                log.write(f"==== {outcome.stage}: {outcome.name}\n{printed}\n")
            self._save()
            print(f"{outcome.status:8}{outcome.stage}: {outcome.name} ({outcome.seconds:g} s)", flush=True)
            if outcome.status == "failed":
                print(printed[-1500:], flush=True)

    def count(self, status: str) -> int:
        return sum(outcome.status == status for outcome in self._outcomes)

    def report(self) -> str:
        """Markdown, for docs/cuda.md."""
        warning = "**A rehearsal on emulated GPUs. Its times mean nothing.** " if self._is_rehearsal else ""
        rows = [
            f"| {o.stage} | {o.name} | {o.status}: {o.detail.replace('|', '/')} | {o.seconds:.0f} |"
            for o in self._outcomes
        ]
        summary = "\n".join(["| Stage | Check | Result | Seconds |", "|---|---|---|---|", *rows])
        tables = [f"{outcome.name}:\n\n{outcome.table}" for outcome in self._outcomes if outcome.table]
        return "\n\n".join([warning + self._machine, summary, *tables]) + "\n"

    def _save(self) -> None:
        outcomes = [asdict(outcome) for outcome in self._outcomes]
        record = {"machine": self._machine, "is_rehearsal": self._is_rehearsal, "outcomes": outcomes}
        for name, text in [("results.json", json.dumps(record, indent=1)), ("report.md", self.report())]:
            partial = self._folder / f"{name}.partial"
            partial.write_text(text, encoding="utf-8")
            partial.replace(self._folder / name)
