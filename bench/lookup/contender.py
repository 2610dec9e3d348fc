"""What the benchmark needs of anything that it times, and how contenders take turns."""

import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from safetensors.torch import load_file

from bench.lookup.results import Row, Timing
from bench.lookup.workload import Point
from tools.interop.compare import compare

EVICTION_BYTES, CACHE_LINE_BYTES = 256 << 20, 64
# Sets the tolerance. It is under the mean of |code x scale| + |bias| in every generated table.
MAGNITUDE_PER_ID = 0.5
BUSY = ", one core busy"


class Contender(Protocol):
    """One way to look up the batches of a workload."""

    def begin(self, point: Point) -> str:
        """Takes the point's batches. Returns the name of the form that it will run in, if it has several."""

    def first_output(self) -> np.ndarray:
        """Its answer to the first batch, with the tables' columns in the config's order."""

    def take_turn(self) -> list[float]:
        """Calls it once on each batch, and returns the microseconds of every call."""


def race(
    point: Point,
    contenders: Mapping[str, Contender],
    rounds: int,
    *,
    unchecked: Collection[str] = (),
    also_busy: Collection[str] = (),
) -> Row:
    """Gives each contender one turn a round. Ends the script if one answers otherwise than the first does.

    Those in `also_busy` get a second turn, while another process keeps a core busy.
    """
    print(f"{point.workload.name}: batch {point.batch_size}", file=sys.stderr)
    forms = {name: contender.begin(point) for name, contender in contenders.items()}
    _require_same_answers(point, {name: one for name, one in contenders.items() if name not in unchecked})

    turns = [(name, False) for name in contenders] + [(name, True) for name in also_busy]
    timings = {name + BUSY * busy: Timing([], forms[name]) for name, busy in turns}
    eviction = np.zeros(EVICTION_BYTES, dtype=np.uint8)
    for _ in range(rounds):
        for name, busy in turns:
            eviction[::CACHE_LINE_BYTES] += 1  # Nothing is warm from an earlier turn.
            with _busy_core(busy):
                timings[name + BUSY * busy].rounds_us.append(contenders[name].take_turn()[point.warmup_calls :])
        turns.reverse()
    return Row(point.workload.name, point.batch_size, timings)


def _require_same_answers(point: Point, contenders: Mapping[str, Contender]) -> None:
    tables = point.workload.tables
    lengths = load_file(point.batch_files[0])["lengths"].view(len(tables), point.batch_size).T
    dims = torch.tensor([table["embedding_dim"] for table in tables])
    magnitudes = {"": MAGNITUDE_PER_ID * lengths.repeat_interleave(dims, dim=1)}
    (first, expected), *others = ((name, torch.from_numpy(one.first_output())) for name, one in contenders.items())
    for name, output in others:
        difference = compare({"": expected}, {"": output}, magnitudes)
        if not difference.matches:
            sys.exit(f"error: the outputs of '{name}' differ from those of '{first}' by {difference.largest:.3g}")


@contextmanager
def _busy_core(busy: bool) -> Iterator[None]:
    if not busy:
        yield
        return
    with subprocess.Popen(["sh", "-c", "echo; while :; do :; done"], stdout=subprocess.PIPE) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, {max(os.sched_getaffinity(0))})
            assert spinner.stdout is not None
            spinner.stdout.readline()
            yield
        finally:
            spinner.send_signal(signal.SIGKILL)
