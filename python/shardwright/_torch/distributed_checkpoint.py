"""Reads the tensors of a `torch.distributed.checkpoint` folder, a few rows at a time, with no process group.

The folder's `.metadata` lists the blocks that each tensor was saved in, and the file and range of each. A block is a
`torch.save` archive of its own.
"""

import math
import pickle
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from shardwright._errors import InvalidInputError
from shardwright._torch.saved_file import SourceFile, StoredRows, read_saved_file
from shardwright._torch.saved_layouts import named_dtype


class _Record:
    """Stands in for any class or function that the metadata names, and only keeps the state that it is given."""

    state: Any = None

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _MetadataUnpickler(pickle.Unpickler):
    """PyTorch's own reader would import and call whatever the file names. This imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        return named_dtype(module, name) or type("Record", (_Record,), {})  # A pickle can set a class's attributes.


@dataclass(frozen=True)
class _Block:
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    source: SourceFile
    start: int
    size_bytes: int

    def overlaps(self, other: "_Block") -> bool:
        sides = zip(self.offsets, self.sizes, other.offsets, other.sizes, strict=True)
        return all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in sides)


@dataclass(frozen=True)
class BlockRows:
    """A tensor that lies in blocks."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    blocks: list[_Block]

    @cached_property
    def _stored(self) -> list[StoredRows]:
        """Opened on first use, since most of a training checkpoint may be the optimizer's."""
        self._require_cover()
        stored = []
        for block in self.blocks:
            rows = read_saved_file(block.source, block.start, block.size_bytes).get("")
            if rows is None or (rows.dtype, rows.shape) != (self.dtype, block.sizes):
                raise InvalidInputError(f"{str(block.source.path)!r} does not hold its block of {self.name!r}")
            stored.append(rows)
        return stored

    def _require_cover(self) -> None:
        inside = all(
            0 <= offset <= whole - size
            for block in self.blocks
            for offset, size, whole in zip(block.offsets, block.sizes, self.shape, strict=True)
        )
        apart = not any(a.overlaps(b) for index, a in enumerate(self.blocks) for b in self.blocks[:index])
        if not (inside and apart and sum(math.prod(block.sizes) for block in self.blocks) == math.prod(self.shape)):
            raise InvalidInputError(f"the checkpoint's blocks do not cover {self.name!r} exactly once")

    def read(self, begin: int, count: int) -> torch.Tensor:
        if not self.shape:
            return self._stored[0].read(0, 1)
        rows = torch.empty((count, *self.shape[1:]), dtype=self.dtype, device="cpu")
        for block, stored in zip(self.blocks, self._stored, strict=True):
            first, end = max(begin, block.offsets[0]), min(begin + count, block.offsets[0] + block.sizes[0])
            if first < end:
                columns = (slice(at, at + size) for at, size in zip(block.offsets[1:], block.sizes[1:], strict=True))
                rows[(slice(first - begin, end - begin), *columns)] = stored.read(first - block.offsets[0], end - first)
        return rows


def read_distributed_checkpoint(folder: Path) -> dict[str, BlockRows]:
    path = folder / ".metadata"
    if not path.is_file():
        raise InvalidInputError(f"{str(folder)!r} has no .metadata, so it is not a finished distributed checkpoint")
    with path.open("rb") as file:
        try:
            return _list_tensors(_MetadataUnpickler(file).load().state, folder)
        except InvalidInputError:
            raise
        except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidInputError(f"{str(path)!r} is not the metadata of a distributed checkpoint") from error


def _list_tensors(metadata: Any, folder: Path) -> dict[str, BlockRows]:
    places = {
        (key.state["fqn"], key.state.get("offset")): place.state for key, place in metadata["storage_data"].items()
    }
    source_of = cache(lambda file: SourceFile(folder / file))
    tensors = {}
    for name, entry in metadata["state_dict_metadata"].items():
        if not entry.state:  # A pickled Python value.
            continue
        blocks = []
        for chunk in entry.state["chunks"]:
            offsets, sizes = chunk.state["offsets"], chunk.state["sizes"]
            if 0 in sizes:
                continue
            place = places[name, offsets]
            if place.get("transform_descriptors"):
                raise InvalidInputError(f"{name!r} in {str(folder)!r} is compressed; save it without extensions")
            if Path(place["relative_path"]).name != place["relative_path"]:
                raise InvalidInputError(f"{str(folder)!r} puts {name!r} outside itself, in {place['relative_path']!r}")
            blocks.append(_Block(offsets, sizes, source_of(place["relative_path"]), place["offset"], place["length"]))
        dtype, *_ = entry.state["properties"].state
        tensors[name] = BlockRows(name, dtype, entry.state["size"], blocks)
    return tensors
