"""Tensors that lie in a file, read a few rows at a time."""

import io
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwright._errors import InvalidInputError

_SMALL_READ = 1 << 16  # Elements.
_CHECKED_AT_ONCE = 1 << 20  # Bytes.


class SourceFile:
    """A file as it is now. It is opened for each read, since a checkpoint may have more files than a process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = _version_of(path.stat())

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Refuses, once the reading is done, a file that is no longer the same."""
        try:
            with self.path.open("rb") as file:
                try:
                    yield file
                finally:
                    if _version_of(os.fstat(file.fileno())) != self._version:
                        raise InvalidInputError(f"{str(self.path)!r} was changed or replaced while it was being read")
        except OSError as error:
            raise InvalidInputError(f"cannot read {str(self.path)!r}: {error.strerror}") from error


def _version_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass
class Record:
    """A range of a file that has a CRC-32. With 0, as after `set_crc32_options(False)`, it has none."""

    name: str
    start: int
    size_bytes: int
    crc: int

    def verify(self, source: SourceFile) -> None:
        if self.crc == 0:
            return
        crc = 0
        with source.open() as file:
            window = Window(file, self.start, self.size_bytes)
            while piece := window.read(_CHECKED_AT_ONCE):
                crc = zlib.crc32(piece, crc)
        if crc != self.crc:
            raise InvalidInputError(f"{str(source.path)!r} is damaged: {self.name} does not match its CRC-32")
        self.crc = 0  # Once is enough, however many tensors are views of it.


@dataclass(frozen=True)
class StoredRows:
    """A strided tensor in a file."""

    source: SourceFile
    offset: int  # Of its first element, in bytes.
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    record: Record | None = None  # Of the archive that it lies in.

    def prepare(self) -> None:
        if self.record is not None:
            self.record.verify(self.source)

    def read(self, begin: int, count: int) -> torch.Tensor:
        shape = (count, *self.shape[1:]) if self.shape else ()
        if 0 in shape:
            return torch.empty(shape, dtype=self.dtype, device="cpu")
        with self.source.open() as file:
            return self._read_block(file, begin * self.strides[0] if shape else 0, shape)

    def _read_block(self, file: io.BufferedReader, first: int, shape: tuple[int, ...]) -> torch.Tensor:
        span = span_of(shape, self.strides)
        if span > max(4 * math.prod(shape), _SMALL_READ):  # Rows of a transposed table lie all over its storage.
            dim = max((d for d, size in enumerate(shape) if size > 1), key=self.strides.__getitem__)
            one = (*shape[:dim], 1, *shape[dim + 1 :])
            return torch.cat(
                [self._read_block(file, first + i * self.strides[dim], one) for i in range(shape[dim])], dim
            )
        data = bytearray(span * self.dtype.itemsize)
        file.seek(self.offset + first * self.dtype.itemsize)
        if file.readinto(data) != len(data):
            raise InvalidInputError(f"{str(self.source.path)!r} is truncated")
        return torch.frombuffer(data, dtype=self.dtype).as_strided(shape, self.strides)


def span_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Window(io.RawIOBase):
    """A range of a file, as a file of its own."""

    def __init__(self, file: io.BufferedReader, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        self.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = {io.SEEK_SET: 0, io.SEEK_CUR: self._file.tell() - self._start, io.SEEK_END: self._size}[whence]
        return self._file.seek(self._start + max(base + offset, 0)) - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(self._size - self.tell(), 0)])


def prepare(rows: object) -> None:
    """Does what a tensor from a file needs before it is read, such as verifying it. Only those in use need it."""
    getattr(rows, "prepare", lambda: None)()
