"""Runs one check of a GPU host, and reads its outcome from what it prints."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

EXIT_SKIPPED = 77
MOST_LOG_BYTES = 300_000  # Of one process. The end is kept.


@dataclass(frozen=True)
class Process:
    command: Sequence[str | Path]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    name: str
    processes: Sequence[Process]  # They run at once, as ranks or as shares of a test suite.
    skip: str = ""  # Why it cannot run here.
    skip_if_printed: str = ""
    summary: str = ""  # A pattern for the line that says most. If there is one, the check must print it.
    has_table: bool = False


@dataclass
class Outcome:
    stage: str
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float = 0
    table: str = ""  # Markdown.


def run_check(stage: str, check: Check, folder: Path, deadline: float) -> tuple[Outcome, str]:
    """The outcome, and all that was printed. `deadline` is of time.time()."""
    start = time.time()
    if check.skip:
        return Outcome(stage, check.name, "skipped", check.skip), ""
    if start >= deadline:
        return Outcome(stage, check.name, "failed", "the stage's time was over before it could start"), ""
    codes, printed = _run_all(check.processes, folder, deadline)
    status, detail = _judge(check, codes, printed)
    table = "\n".join(re.findall(r"^\|.*\|$", printed, re.MULTILINE)) if check.has_table else ""
    return Outcome(stage, check.name, status, detail, round(time.time() - start, 1), table), printed


def _run_all(processes: Sequence[Process], folder: Path, deadline: float) -> tuple[list[int | None], str]:
    """A code is None if the deadline ended the process."""
    with tempfile.TemporaryDirectory() as scratch:
        logs = [Path(scratch, f"{index}.log") for index in range(len(processes))]
        children: list[subprocess.Popen[bytes]] = []
        try:
            for process, path in zip(processes, logs, strict=True):
                with path.open("wb") as log:
                    children.append(
                        subprocess.Popen(
                            process.command,
                            cwd=folder,
                            env={**os.environ, "TEST_TMPDIR": scratch, **process.environment},
                            stdin=subprocess.DEVNULL,
                            stdout=log,
                            stderr=log,
                            start_new_session=True,
                        )
                    )
            for child in children:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(max(deadline - time.time(), 0))
            codes = [child.poll() for child in children]
        finally:
            for child in children:  # Not waited for: one that is stuck in the driver may never end.
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        return codes, "".join(path.read_bytes()[-MOST_LOG_BYTES:].decode(errors="replace") for path in logs)


def _judge(check: Check, codes: list[int | None], printed: str) -> tuple[Literal["passed", "failed", "skipped"], str]:
    passed, failed, skipped = _count_tests(printed)
    reasons = re.findall(r"(?:^skipped: |: Skipped\n|^SKIPPED \[\d+\] \S+ )(.+)", printed, re.MULTILINE)
    why = "; ".join(dict.fromkeys(reasons))
    counts = f"{passed} passed, {failed} failed" + (f", {skipped} skipped ({why})" if skipped else "")
    so_far = f": {counts}" if passed or failed else ""
    if check.skip_if_printed and check.skip_if_printed in printed:
        return "skipped", check.skip_if_printed
    if None in codes:
        return "failed", f"it ran out of time{so_far}"
    if code := next((code for code in codes if code not in (0, EXIT_SKIPPED)), 0):
        last_line = printed.strip().rpartition("\n")[2][:200]
        return "failed", f"exit code {code}{so_far or ': ' + last_line}"
    if EXIT_SKIPPED in codes or (skipped and not passed):
        return "skipped", why
    if check.summary:
        found = re.search(check.summary, printed)
        return ("passed", found[0]) if found else ("failed", f"it did not print {check.summary!r}")
    if check.has_table:
        return "passed", "see its table"
    return ("passed", counts) if passed and not failed else ("failed", f"it ended with {counts}")


def _count_tests(printed: str) -> tuple[int, int, int]:
    """From GoogleTest's line for each test, or else the closing line of pytest and gpu_check."""
    if closing := re.search(r"^(\d+) passed, (\d+) failed(?:, (\d+) skipped)?$", printed, re.MULTILINE):
        return int(closing[1]), int(closing[2]), int(closing[3] or 0)
    words = re.findall(r"^\[ +(OK|FAILED|SKIPPED) +\] .* \(\d+ ms\)$", printed, re.MULTILINE)
    return words.count("OK"), words.count("FAILED"), words.count("SKIPPED")
