"""TorchRec on huge pages. PyTorch decides that once, as it starts, so this contender is another process."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Self
from unittest.mock import patch

import numpy as np
import torch

from bench.lookup.contender import Contender
from bench.lookup.torchrec_rival import torchrec
from bench.lookup.workload import Point, Workload

_contenders: list[Contender] = []  # In that process, the one.


class TorchRecOnHugePages:
    def __init__(self, workload: Workload) -> None:
        with patch.dict(os.environ, THP_MEM_ALLOC_ENABLE="1"):
            self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._started = self._process.submit(_start, workload)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.shutdown()

    def begin(self, point: Point) -> str:
        self._started.result()
        return str(self._process.submit(_call, "begin", point).result())

    def first_output(self) -> np.ndarray:
        return np.asarray(self._process.submit(_call, "first_output").result())

    def take_turn(self) -> list[float]:
        return list(self._process.submit(_call, "take_turn").result())


def _start(workload: Workload) -> None:
    torch.set_num_threads(1)
    _contenders.append(torchrec(workload, "table_wise"))


def _call(method: str, *arguments: object) -> Any:
    return getattr(_contenders[0], method)(*arguments)
