"""Which GPUs ranks get, and calls on them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardwright import _native
from shardwright._torch.weights import DTYPES


@dataclass(frozen=True)
class Gpu:
    uuid: str
    memory_bytes: int


def find_gpu(index: int | None) -> Gpu | None:
    """None unless both this build and PyTorch can use it. Without an index, PyTorch's current one."""
    if _native.gpu_count() == 0 or not torch.cuda.is_available():
        return None
    if index is not None and not 0 <= index < torch.cuda.device_count():
        return None
    properties = torch.cuda.get_device_properties(index)
    return Gpu(str(properties.uuid), properties.total_memory)


def share_memory(gpus: Sequence[Gpu]) -> list[int]:
    """Each rank's, from each rank's GPU. Those that have the same one get equal parts of it."""
    ranks = Counter(gpus)
    return [gpu.memory_bytes // ranks[gpu] for gpu in gpus]


def forward_on_gpu(
    engine: _native.Engine, batch: _native.Batch, home: torch.device
) -> tuple[list[torch.Tensor], list[torch.Tensor], int]:
    """The matrices, each sequence's lengths, and the skipped ids. The work goes on `home`'s current stream."""

    def allocate(dtype: str, rows: int, columns: int) -> torch.Tensor:
        return torch.empty((rows, columns), dtype=DTYPES[dtype], device=home)

    matrices, lengths, skipped = engine.forward_on_gpu(batch, torch.cuda.current_stream(home).cuda_stream, allocate)
    return matrices, [column.view(-1) for column in lengths], skipped
