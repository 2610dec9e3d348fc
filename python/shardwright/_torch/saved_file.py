"""Reads the tensors of a `torch.save` archive from disk, a few rows at a time.

PyTorch's weights-only loader, asked for the meta device, gives each tensor's layout and where its storage lies.
"""

import io
import pickle
import struct
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from shardwright._errors import InvalidInputError

_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip record. It ends with the lengths of the two fields that follow.
_WRAPPERS = {"torchrec.tensor_types.UInt2Tensor", "torchrec.tensor_types.UInt4Tensor"}


@dataclass(frozen=True)
class StoredRows:
    """A strided tensor in a file."""

    path: Path
    offset: int  # Of its first element, in bytes.
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, begin: int, count: int) -> torch.Tensor:
        shape = (count, *self.shape[1:]) if self.shape else ()
        if 0 in shape:
            return torch.empty(shape, dtype=self.dtype, device="cpu")
        data = bytearray(_span(shape, self.strides) * self.dtype.itemsize)
        with self.path.open("rb") as file:
            file.seek(self.offset + begin * (self.strides[0] if shape else 0) * self.dtype.itemsize)
            if file.readinto(data) != len(data):
                raise InvalidInputError(f"{str(self.path)!r} is truncated, or changed while it was being read")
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


def read_saved_file(path: Path, start: int = 0, size: int | None = None) -> dict[str, StoredRows]:
    """The tensors in nested dicts are named with dots between the keys. An archive of one tensor names it ""."""
    with path.open("rb") as file:
        archive = io.BufferedReader(_Window(file, start, path.stat().st_size if size is None else size))
        records = _stored_records(archive, path)
        saved = _load_layouts(archive, path)

    tensors = {}
    for name, tensor in _flatten(saved, ()):
        if tensor.layout != torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise InvalidInputError(f"{name!r} in {str(path)!r} is a {tensor.layout} tensor, not a plain one")
        shape, strides = tuple(tensor.shape), tuple(tensor.stride())
        record = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        if record is None:
            raise InvalidInputError(f"{name!r} in {str(path)!r} has no values: it was saved from the meta device")
        first = int(tensor.storage_offset()) * tensor.dtype.itemsize
        if tensor.numel() > 0 and first + _span(shape, strides) * tensor.dtype.itemsize > records.get(record, 0):
            raise InvalidInputError(
                f"{name!r} is not where torch.save puts it in {str(path)!r}; the file is damaged, or was packed anew"
            )
        tensors[name] = StoredRows(path, start + record + first, tensor.dtype, shape, strides)
    return tensors


def _stored_records(archive: IO[bytes], path: Path) -> dict[int, int]:
    """The size of each uncompressed record, by where its bytes start."""
    records = {}
    try:
        with zipfile.ZipFile(archive) as directory:
            for record in directory.infolist():
                if record.compress_type == zipfile.ZIP_STORED:
                    archive.seek(record.header_offset)
                    fields = sum(_LOCAL_HEADER.unpack(archive.read(_LOCAL_HEADER.size)))
                    records[record.header_offset + _LOCAL_HEADER.size + fields] = record.file_size
    except (zipfile.BadZipFile, struct.error) as error:
        raise InvalidInputError(
            f"{str(path)!r} is not a whole archive as torch.save has written since PyTorch 1.6; for a safetensors "
            "file, use `shardwright quantize`"
        ) from error
    return records


def _load_layouts(archive: IO[bytes], path: Path) -> object:
    try:
        archive.seek(0)
        unsafe = set(torch.serialization.get_unsafe_globals_in_checkpoint(archive))
        if unsafe <= _WRAPPERS:
            archive.seek(0)
            with torch.serialization.safe_globals(_wrapper_types() if unsafe else []):
                return torch.load(archive, map_location="meta", weights_only=True, mmap=False)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError) as error:
        raise InvalidInputError(f"PyTorch cannot load {str(path)!r} as weights: {error}") from error
    raise InvalidInputError(
        f"{str(path)!r} holds more than weights, and loading it would run {', '.join(sorted(unsafe - _WRAPPERS))}; "
        "save model.state_dict() alone"
    )


def _wrapper_types() -> list[Any]:
    from torchrec.tensor_types import UInt2Tensor, UInt4Tensor

    return [UInt2Tensor, UInt4Tensor]


def _flatten(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(keys), getattr(value, "elem", value)
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flatten(inner, (*keys, str(key)))
