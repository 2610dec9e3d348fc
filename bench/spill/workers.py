"""Starts the worker, under a cap on its memory that the page cache counts against."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.interop.command import ROOT

WORKER = ROOT / "bazel-bin/bench/spill/worker"


@dataclass(frozen=True)
class Table:
    path: Path
    rows: int
    dim: int

    @property
    def bytes(self) -> int:
        """In memory, as INT8."""
        return self.rows * (self.dim + 4)

    @property
    def budget_bytes(self) -> int:
        return self.bytes // 20


@dataclass(frozen=True)
class Turn:
    median_us: float
    hit_rate: float
    peak_bytes: int
    digest: int


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def capped(limit_bytes: int | None, name: str) -> Iterator[Sequence[str | Path]]:
    """What to put before a command. It makes a control group inside this process's own, and removes it afterwards."""
    if limit_bytes is None:
        yield []
        return
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent, limit = (f"memory{own['memory']}", "memory.limit_in_bytes") if "memory" in own else (own[""], "memory.max")
    group = Path(f"/sys/fs/cgroup/{parent}/shardwright-{os.getpid()}-{name}")
    group.mkdir()
    try:
        (group / limit).write_text(str(limit_bytes))
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        group.rmdir()


class Worker:
    def __init__(self, process: "subprocess.Popen[str]", table: Table) -> None:
        self._process, self._table = process, table

    def turn(self, seed: int, batches: int, exponent: float = 1.05, different_ids: int = 0, threads: int = 1) -> Turn:
        assert self._process.stdin and self._process.stdout
        print(seed, batches, exponent, different_ids or self._table.rows, threads, file=self._process.stdin, flush=True)
        if not (words := self._process.stdout.readline().split()):
            raise SystemExit(f"error: {self._process.args!r} ended with code {self._process.wait()}")
        return Turn(float(words[0]), float(words[1]), int(words[2]), int(words[3]))


@contextlib.contextmanager
def start(contender: str, table: Table, limit_bytes: int | None = None) -> Iterator[Worker]:
    with capped(limit_bytes, contender) as prefix:
        command = [*prefix, WORKER, contender, table.path, str(table.budget_bytes)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            yield Worker(process, table)
