"""Named tensors that the C++ library reads a few rows at a time, from several threads."""

import math
import os
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.dlpack import to_dlpack

from shardwright import _native
from shardwright._config import Config, Path, to_json
from shardwright._errors import InvalidInputError

# By the engine's names.
DTYPES = {
    "uint8": torch.uint8,
    "int32": torch.int32,
    "int64": torch.int64,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
}
_SAFETENSORS_TYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


class Rows(Protocol):
    """A tensor, wherever it lies."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shape(self) -> Sequence[int]: ...

    def read(self, begin: int, count: int) -> torch.Tensor:
        """That many entries of the first dimension, or all of a scalar."""


class LiveRows:
    """A tensor in memory, on any device."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self._tensor: torch.Tensor = getattr(tensor, "elem", tensor)  # TorchRec wraps INT4 and INT2 weights.
        if self._tensor.is_meta:
            raise InvalidInputError(
                f"{name} is on the meta device, so it has no values; load the model first, or give "
                "shard_quant_model a checkpoint="
            )
        if type(self._tensor) not in (torch.Tensor, torch.nn.Parameter) or self._tensor.layout != torch.strided:
            raise InvalidInputError(f"{name} is a {self._tensor.layout} {type(tensor).__name__}, not a plain tensor")
        self._tensor = self._tensor.detach()
        self.dtype, self.shape = self._tensor.dtype, self._tensor.shape

    def read(self, begin: int, count: int) -> torch.Tensor:
        return self._tensor[begin : begin + count] if self.shape else self._tensor

    def as_host_floats(self) -> object | None:
        """A DLPack capsule, if the quantizer can read this where it lies."""
        tensor = self._tensor
        is_table = tensor.dim() == 2 and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        return to_dlpack(tensor) if is_table and tensor.is_cpu and not tensor.is_neg() else None


def prefix_of(module_path: str) -> str:
    return f"{module_path}." if module_path else ""


class LazyState(OrderedDict[str, Any]):
    """A state_dict into which a sharded module puts Rows, instead of a copy of every table."""

    def without(self, prefixes: Iterable[str]) -> "LazyState":
        unwanted = tuple(prefixes)
        return LazyState(item for item in self.items() if not item[0].startswith(unwanted))

    def without_kernels(self, module_paths: Iterable[str]) -> "LazyState":
        """TorchRec's quantized modules also list their kernels' bookkeeping."""
        return self.without(f"{prefix_of(path)}tbes." for path in module_paths)

    def as_rows(self) -> dict[str, Rows]:
        """Without the entries that are not tensors, such as a module's extra state."""
        return {
            name: value if isinstance(value, ResidentRows) else LiveRows(name, value)
            for name, value in self.items()
            if isinstance(value, torch.Tensor | ResidentRows)
        }


@dataclass(frozen=True)
class ResidentRows:
    """A tensor of an unsplit checkpoint, gathered from an engine's shards."""

    weights: _native.ResidentWeights
    name: str
    dtype: torch.dtype
    shape: Sequence[int]

    def read(self, begin: int, count: int) -> torch.Tensor:
        return torch.from_dlpack(self.weights.read_rows(self.name, begin, count))


@dataclass(frozen=True)
class RepaddedRows:
    """Stored rows, with more or less padding."""

    rows: Rows
    shape: tuple[int, int]
    dtype: torch.dtype = torch.uint8

    def read(self, begin: int, count: int) -> torch.Tensor:
        return torch.nn.functional.pad(self.rows.read(begin, count), (0, self.shape[1] - self.rows.shape[1]))


class Weights:
    """What the extension reads from."""

    def __init__(self, tensors: Mapping[str, Rows], origin: str) -> None:
        self.origin = origin
        self._tensors = tensors
        for name, rows in tensors.items():
            if rows.dtype not in _SAFETENSORS_TYPES:
                raise InvalidInputError(f"tensor {name!r} of {origin} is {rows.dtype}, which safetensors cannot hold")

    def specs(self) -> list[tuple[str, str, Sequence[int], int]]:
        return [
            (name, _SAFETENSORS_TYPES[rows.dtype], list(rows.shape), math.prod(rows.shape) * rows.dtype.itemsize)
            for name, rows in self._tensors.items()
        ]

    def host_floats(self) -> dict[str, object]:
        live = ((name, rows.as_host_floats()) for name, rows in self._tensors.items() if isinstance(rows, LiveRows))
        return {name: capsule for name, capsule in live if capsule is not None}

    def read_bytes(self, name: str, begin: int, count: int) -> object:
        rows = self._tensors[name].read(begin, count).cpu().contiguous()
        # A dimension of one may keep any stride, which viewing as bytes would trip over.
        return to_dlpack(rows.as_strided((rows.numel(),), (1,)).view(torch.uint8))


@dataclass(frozen=True)
class WrittenTable:
    """One table of a checkpoint that was just written."""

    module_path: str
    name: str
    data_type: str
    source_bytes: int
    written_bytes: int
    relative_rms_error: float | None  # None if it was quantized already.


def keep_inputs(output: Path, *arguments: object) -> None:
    """Refuses an output that is one of the arguments which are paths."""
    for path in arguments:
        if isinstance(path, str | os.PathLike) and os.path.exists(output) and os.path.samefile(output, path):
            raise InvalidInputError(f"{os.fspath(output)!r} is also an input, and would be overwritten")


def write_checkpoint(
    config: Config, weights: Weights, path: Path, *, split: bool, max_error: float | None
) -> list[WrittenTable]:
    return [WrittenTable(*table) for table in _native.quantize(to_json(config), weights, path, split, max_error)]
