"""Reads the tensors of a `torch.save` archive from disk, a few rows at a time."""

import io
import math
import os
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from shardwright._errors import InvalidInputError
from shardwright._torch.saved_layouts import read_layouts

_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip record. It ends with the lengths of the two fields that follow.
_SMALL_READ = 1 << 16  # Elements.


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


@dataclass(frozen=True)
class StoredRows:
    """A strided tensor in a file."""

    source: SourceFile
    offset: int  # Of its first element, in bytes.
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, begin: int, count: int) -> torch.Tensor:
        shape = (count, *self.shape[1:]) if self.shape else ()
        if 0 in shape:
            return torch.empty(shape, dtype=self.dtype, device="cpu")
        with self.source.open() as file:
            return self._read_block(file, begin * self.strides[0] if shape else 0, shape)

    def _read_block(self, file: io.BufferedReader, first: int, shape: tuple[int, ...]) -> torch.Tensor:
        span = _span(shape, self.strides)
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


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class _Window(io.RawIOBase):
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


def read_saved_file(source: SourceFile, start: int = 0, size: int | None = None) -> dict[str, StoredRows]:
    """The archive may be a range of the file. Tensors are named as `read_layouts` does."""
    with source.open() as file:
        window = io.BufferedReader(_Window(file, start, os.fstat(file.fileno()).st_size if size is None else size))
        try:
            with zipfile.ZipFile(window) as archive:
                return _list_tensors(archive, window, source, start)
        except (zipfile.BadZipFile, KeyError, struct.error) as error:
            raise InvalidInputError(
                f"{str(source.path)!r} is not a whole archive as torch.save has written since PyTorch 1.6; for a "
                "safetensors file, use `shardwright quantize`"
            ) from error


def _list_tensors(archive: zipfile.ZipFile, window: IO[bytes], source: SourceFile, start: int) -> dict[str, StoredRows]:
    path = source.path
    records = {record.filename.partition("/")[2]: record for record in archive.infolist()}  # All are in one folder.
    if "byteorder" in records and archive.read(records["byteorder"]) != b"little":
        raise InvalidInputError(f"{str(path)!r} was saved on a big-endian machine")
    with archive.open(records["data.pkl"]) as pickled:
        layouts = read_layouts(pickled, str(path))

    tensors = {}
    for name, layout in layouts.items():
        if layout.record is None:
            raise InvalidInputError(f"{name!r} in {str(path)!r} has no values: it was saved from the meta device")
        record = records[f"data/{layout.record}"]
        if record.compress_type != zipfile.ZIP_STORED:
            raise InvalidInputError(
                f"{str(path)!r} was compressed after torch.save wrote it; load it and save it again"
            )
        first, span = layout.offset * layout.dtype.itemsize, _span(layout.shape, layout.strides) * layout.dtype.itemsize
        if span > 0 and first + span > record.file_size:
            raise InvalidInputError(f"{str(path)!r} is damaged: {name!r} reaches past its storage")
        window.seek(record.header_offset)
        header_bytes = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size)))
        offset = start + record.header_offset + header_bytes + first
        tensors[name] = StoredRows(source, offset, layout.dtype, layout.shape, layout.strides)
    return tensors
