"""Named tensors that the C++ library reads a few rows at a time, from several threads."""

import math
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.dlpack import to_dlpack

from shardwright import _native
from shardwright._calls import interruptibly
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
SAFETENSORS_TYPES = {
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
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: "F4",  # The file's shape counts each of a byte's two values.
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


class DenseState(OrderedDict[str, Any]):
    """A state_dict out of which a sharded module leaves its tables."""


@dataclass(frozen=True)
class ResidentRows:
    """A tensor of an unsplit checkpoint, gathered from an engine's shards."""

    weights: _native.ResidentWeights
    name: str
    dtype: torch.dtype
    shape: Sequence[int]

    def read(self, begin: int, count: int) -> torch.Tensor:
        return torch.from_dlpack(self.weights.read_rows(self.name, begin, count))


def resident_rows(live: _native.LiveModel) -> dict[str, ResidentRows]:
    weights = live.weights()
    return {name: ResidentRows(weights, name, DTYPES[dtype], shape) for name, dtype, shape in weights.specs()}


def as_rows(state: Mapping[str, object]) -> dict[str, Rows]:
    """Without the entries that no table has, such as a module's extra state."""
    return {
        name: value if isinstance(value, ResidentRows) else LiveRows(name, value)
        for name, value in state.items()
        if isinstance(value, torch.Tensor | ResidentRows)
    }


class Weights:
    """What the extension reads from. Rows of a type that PyTorch lacks are bytes, with the file's `stored_as`."""

    def __init__(self, tensors: Mapping[str, Rows], origin: str, metadata: Mapping[str, str] | None = None) -> None:
        self.origin = origin
        self.tensors = tensors
        self.metadata = dict(metadata or {})
        for name, rows in tensors.items():
            if rows.dtype not in SAFETENSORS_TYPES or (rows.dtype == torch.float4_e2m1fn_x2 and not rows.shape):
                raise InvalidInputError(f"tensor {name!r} of {origin} is {rows.dtype}, which safetensors cannot hold")

    def specs(self) -> list[tuple[str, str, Sequence[int], int, int]]:
        """Each tensor's name, its type and shape in a file, its bytes, and its rows."""
        specs = []
        for name, rows in self.tensors.items():
            word, shape = SAFETENSORS_TYPES[rows.dtype], list(rows.shape)
            stored_as = getattr(rows, "stored_as", None) or (
                word,
                [*shape[:-1], 2 * shape[-1]] if word == "F4" else shape,
            )
            specs.append((name, *stored_as, math.prod(shape) * rows.dtype.itemsize, shape[0] if shape else 1))
        return specs

    def host_floats(self) -> dict[str, object]:
        live = ((name, rows.as_host_floats()) for name, rows in self.tensors.items() if isinstance(rows, LiveRows))
        return {name: capsule for name, capsule in live if capsule is not None}

    def place_in_file(self, name: str) -> tuple[_native.SafetensorsFile, str] | None:
        """The safetensors file that has the tensor, and its name there."""
        place: tuple[_native.SafetensorsFile, str] | None = getattr(self.tensors[name], "place", None)
        return place

    def read_bytes(self, name: str, begin: int, count: int) -> object:
        rows = self.tensors[name].read(begin, count).resolve_conj().resolve_neg()
        rows = (rows.view(torch.uint8) if rows.dtype.itemsize == 1 else rows).cpu().contiguous()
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
    tables = interruptibly(_native.quantize, to_json(config), weights, path, split, max_error, weights.metadata)
    return [WrittenTable(*table) for table in tables]
