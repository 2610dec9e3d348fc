"""Tensors that were saved in blocks, by one rank or by several."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from shardwright._errors import InvalidInputError
from shardwright._torch.stored_rows import prepare
from shardwright._torch.weights import Rows


@dataclass(frozen=True)
class Block:
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    open: Callable[[], Rows]

    @classmethod
    def of(cls, offsets: Iterable[int], rows: Rows) -> Self:
        return cls(tuple(map(int, offsets)), tuple(rows.shape), lambda: rows)

    def overlaps(self, other: "Block") -> bool:
        sides = zip(self.offsets, self.sizes, other.offsets, other.sizes, strict=True)
        return all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in sides)


@dataclass(frozen=True)
class BlockRows:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    blocks: list[Block]

    def prepare(self) -> None:
        for _, rows in self._opened:
            prepare(rows)

    @cached_property
    def _opened(self) -> list[tuple[Block, Rows]]:
        """Opened on first use, since most of a training checkpoint may be the optimizer's."""
        blocks = [block for block in self.blocks if 0 not in block.sizes]
        if not self._is_covered_by(blocks):
            raise InvalidInputError(
                f"the checkpoint's blocks do not cover {self.name!r} exactly once; if each rank saved a file of its "
                "own, give convert the list of all of them"
            )
        opened = [(block, block.open()) for block in blocks]
        if any((rows.dtype, tuple(rows.shape)) != (self.dtype, block.sizes) for block, rows in opened):
            raise InvalidInputError(f"a block of {self.name!r} has another type or shape than the checkpoint states")
        return opened

    def _is_covered_by(self, blocks: list[Block]) -> bool:
        if any(not len(block.offsets) == len(block.sizes) == len(self.shape) for block in blocks):
            return False
        inside = all(
            0 <= offset <= whole - size
            for block in blocks
            for offset, size, whole in zip(block.offsets, block.sizes, self.shape, strict=True)
        )
        apart = not any(a.overlaps(b) for index, a in enumerate(blocks) for b in blocks[:index])
        return inside and apart and sum(math.prod(block.sizes) for block in blocks) == math.prod(self.shape)

    def read(self, begin: int, count: int) -> torch.Tensor:
        if not self.shape:
            return self._opened[0][1].read(0, 1)
        rows = torch.empty((count, *self.shape[1:]), dtype=self.dtype, device="cpu")
        for block, stored in self._opened:
            first, end = max(begin, block.offsets[0]), min(begin + count, block.offsets[0] + block.sizes[0])
            if first < end:
                columns = (slice(at, at + size) for at, size in zip(block.offsets[1:], block.sizes[1:], strict=True))
                rows[(slice(first - begin, end - begin), *columns)] = stored.read(first - block.offsets[0], end - first)
        return rows


@dataclass(frozen=True)
class MeshPart:
    """One rank's part of a DTensor. Where it lies depends on the mesh, whose size the other ranks' files show."""

    rows: Rows
    shape: tuple[int, ...]  # Of the whole.
    dims: tuple[int | None, ...]  # For each dimension of the mesh, that of the tensor which it cuts.
    coordinate: tuple[int, ...]

    def in_mesh(self, name: str, mesh: Sequence[int]) -> BlockRows:
        """Each dimension of the mesh cuts as torch.chunk does."""
        offsets, sizes = [0] * len(self.shape), list(self.shape)
        for dim, at, count in zip(self.dims, self.coordinate, mesh, strict=False):
            if dim is not None and dim < len(sizes):
                step = -(-sizes[dim] // count)
                offsets[dim] += min(at * step, sizes[dim])
                sizes[dim] = max(min(step, sizes[dim] - at * step), 0)
        # Otherwise a file is missing, which reading the tensor then reports.
        blocks = [Block.of(offsets, self.rows)] if tuple(sizes) == tuple(self.rows.shape) else []
        return BlockRows(name, self.rows.dtype, self.shape, blocks)


def merge_ranks(files: Iterable[Mapping[str, object]]) -> dict[str, object]:
    """Joins the blocks that the ranks saved. Of what several ranks hold, such as a dense layer, the first's counts."""
    each: dict[str, list[object]] = defaultdict(list)
    for values in files:
        for name, value in values.items():
            each[name].append(value)
    return {name: _merge(name, values) for name, values in each.items()}


def _merge(name: str, values: list[object]) -> object:
    coordinates = [value.coordinate for value in values if isinstance(value, MeshPart)]
    mesh = [max(along) + 1 for along in zip(*coordinates, strict=False)]
    parts = [value.in_mesh(name, mesh) if isinstance(value, MeshPart) else value for value in values]
    sharded = [part for part in parts if isinstance(part, BlockRows)]
    if not sharded:
        return parts[0]
    first = sharded[0]
    if len(sharded) < len(parts) or any((part.dtype, part.shape) != (first.dtype, first.shape) for part in sharded):
        raise InvalidInputError(f"the files disagree on the type or shape of {name!r}, so they are not of one save")
    blocks = {(block.offsets, block.sizes): block for part in reversed(sharded) for block in part.blocks}
    return BlockRows(name, first.dtype, first.shape, list(blocks.values()))
