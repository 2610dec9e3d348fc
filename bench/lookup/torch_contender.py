"""Any module that takes a KeyedJaggedTensor, as a contender."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from safetensors.torch import load
from torchrec import KeyedJaggedTensor

from bench.lookup.workload import Point, Workload
from tools.interop.torchrec_model import build_collection

Forward = Callable[[KeyedJaggedTensor], torch.Tensor]


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, workload: Workload, device: str = "meta") -> None:
        super().__init__()
        self.ebc = build_collection(workload.config["modules"][0], device=device)

    def forward(self, batch: KeyedJaggedTensor) -> torch.Tensor:
        return self.ebc(batch).values()


class TorchContender:
    """At each point it tries every form with every type of ids, and then runs in the fastest."""

    def __init__(self, model: Model, forms: Mapping[str, Forward], id_types: Sequence[torch.dtype]) -> None:
        self._model, self._forms, self._id_types = model, forms, id_types
        self._forward: Forward = model
        self._keys: list[str] = []
        self._batches: list[KeyedJaggedTensor] = []

    def begin(self, point: Point) -> str:
        """Batches are built beforehand, with the offsets that TorchRec would otherwise compute in the call."""
        self._keys = [table["name"] for table in point.workload.tables]
        stored = [load(file.read_bytes()) for file in point.batch_files]
        fastest_us, fastest = float("inf"), ""
        for dtype in self._id_types:
            batches = [
                KeyedJaggedTensor(self._keys, s["values"].to(dtype), lengths=s["lengths"]).sync() for s in stored
            ]
            for batch in batches:
                batch.offsets()
            for name, forward in self._forms.items():
                trial_us = statistics.median(_time_calls(forward, batches)[point.warmup_calls :])
                if trial_us < fastest_us:
                    fastest_us, fastest = trial_us, f"{name}, {str(dtype).removeprefix('torch.')}"
                    self._forward, self._batches = forward, batches
        return fastest

    def first_output(self) -> np.ndarray:
        with torch.inference_mode():
            layout = self._model.ebc(self._batches[0])  # Sharded TorchRec orders its columns by rank.
            parts = self._forward(self._batches[0]).split(layout.length_per_key(), dim=1)
            by_key = dict(zip(layout.keys(), parts, strict=True))
            return np.concatenate([by_key[key].numpy() for key in self._keys], axis=1)

    def take_turn(self) -> list[float]:
        return _time_calls(self._forward, self._batches)


def _time_calls(forward: Forward, batches: list[KeyedJaggedTensor]) -> list[float]:
    times_us = []
    gc.disable()
    with torch.inference_mode():
        for batch in batches:
            start = time.perf_counter_ns()
            forward(batch)
            times_us.append((time.perf_counter_ns() - start) / 1000)
    gc.enable()
    return times_us
