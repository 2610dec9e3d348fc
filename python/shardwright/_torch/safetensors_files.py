"""Safetensors files as Rows."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from shardwright import _native
from shardwright._calls import interruptibly
from shardwright._errors import InvalidInputError
from shardwright._torch.block_rows import Block, BlockRows
from shardwright._torch.weights import SAFETENSORS_TYPES, LiveRows, Rows, Weights

TORCH_TYPES = {word: dtype for dtype, word in SAFETENSORS_TYPES.items()}


@dataclass(frozen=True)
class _FileRows:
    """The extension reads them, and verifies any checksums."""

    file: _native.SafetensorsFile
    name: str
    dtype: torch.dtype
    shape: Sequence[int]
    stored_as: tuple[str, Sequence[int]] | None = None

    @property
    def place(self) -> tuple[_native.SafetensorsFile, str]:
        return self.file, self.name

    def read(self, begin: int, count: int) -> torch.Tensor:
        shape = (count, *self.shape[1:]) if self.shape else ()
        if 0 in shape:
            return torch.empty(shape, dtype=self.dtype, device="cpu")
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        data = torch.from_dlpack(self.file.read_bytes(self.name, begin * row_bytes, count * row_bytes))
        return data.view(self.dtype).view(shape)


def torch_shape(word: str, shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // 2) if word == "F4" and shape else tuple(shape)


def open_safetensors(path: str | Path) -> Weights:
    """A file, or an index."""
    file = interruptibly(_native.SafetensorsFile, path)
    tensors: dict[str, Rows] = {}
    for name, word, shape, size_bytes in file.specs():
        dtype = TORCH_TYPES.get(word)
        if dtype is not None and math.prod(torch_shape(word, shape)) * dtype.itemsize == size_bytes:
            tensors[name] = _FileRows(file, name, dtype, torch_shape(word, shape))
        else:
            tensors[name] = _FileRows(file, name, torch.uint8, (size_bytes,), (word, shape))
    return Weights(tensors, os.fsencode(path).decode(errors="backslashreplace"), file.metadata())


def write_safetensors(path: str, tensors: Mapping[str, torch.Tensor], others: Weights | None = None) -> None:
    """With checksums, and with the tensors and the metadata of `others`."""
    others = others or Weights({}, "")
    if wrong := [name for name, tensor in tensors.items() if not isinstance(tensor, torch.Tensor)]:
        raise InvalidInputError(f"{wrong[0]!r} is a {type(tensors[wrong[0]]).__name__}, but must be a tensor")
    rows = {**others.tensors, **{name: LiveRows(name, tensor) for name, tensor in tensors.items()}}
    interruptibly(_native.write_tensors, Weights(rows, "the tensors"), path, others.metadata)


def saved_offsets(metadata: dict[str, str], name: str, dims: int) -> tuple[int, ...]:
    """Where a tensor that torch.distributed.checkpoint wrote lies in the whole."""
    block = json.loads(metadata.get("DCP_SHARDING_INFO", "{}")).get(name)
    return (0,) * dims if block is None else tuple(map(int, block["saved_offsets"]))


def read_safetensors_shards(paths: Sequence[Path]) -> dict[str, object]:
    """What HuggingFaceStorageWriter saves without an index. A tensor's shape is the extent of its blocks."""
    blocks: dict[str, list[Block]] = defaultdict(list)
    for path in paths:
        weights = open_safetensors(path)
        try:
            for name, rows in weights.tensors.items():
                blocks[name].append(Block.of(saved_offsets(weights.metadata, name, len(rows.shape)), rows))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidInputError(f"{str(path)!r} has damaged metadata under 'DCP_SHARDING_INFO'") from error
    tensors: dict[str, object] = {}
    for name, parts in blocks.items():
        ends = [[at + size for at, size in zip(part.offsets, part.sizes, strict=False)] for part in parts]
        shape = tuple(map(max, zip(*ends, strict=False)))
        is_whole = len(parts) == 1 and parts[0].sizes == shape
        tensors[name] = parts[0].open() if is_whole else BlockRows(name, parts[0].open().dtype, shape, parts)
    return tensors
