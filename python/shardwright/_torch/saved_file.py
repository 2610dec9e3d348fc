"""Reads what `torch.save` wrote, in either format, with its tensors left on disk."""

import io
import os
import struct
import zipfile
from collections.abc import Callable
from typing import IO, Any

from shardwright._errors import InvalidInputError
from shardwright._torch.saved_layouts import Layout, Unpickler, unpickling
from shardwright._torch.saved_values import list_values
from shardwright._torch.stored_rows import Record, SourceFile, StoredRows, Window, span_of
from shardwright._torch.structures import Foreign

ZIP_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip record. It ends with the lengths of the two fields that follow.
_LEGACY_SIGNATURE = 0x1950A86A20F9469CFC6C


def read_saved_file(source: SourceFile, start: int = 0, size: int | None = None) -> dict[str, object]:
    """It may be a range of the file. Values are named as `list_values` does."""
    origin = str(source.path)
    with source.open() as file:
        window = io.BufferedReader(Window(file, start, os.fstat(file.fileno()).st_size if size is None else size))
        try:
            is_legacy = window.peek(1)[:1] == b"\x80"  # A pickle.
            saved, find_record = (_read_legacy if is_legacy else _read_archive)(window, source, start)

            def place(name: str, layout: Layout) -> object:
                return _place(name, layout, source, find_record)

            with unpickling(origin):
                return list_values(saved, place)
        except (zipfile.BadZipFile, KeyError, NotImplementedError, OverflowError, UnicodeError, struct.error) as error:
            raise InvalidInputError(f"{origin!r} is not a whole archive of torch.save's, nor safetensors") from error


def _place(name: str, layout: Layout, source: SourceFile, find_record: Callable[[str], Record]) -> object:
    if layout.record is None:
        return Foreign("a tensor that was saved from the meta device", holds_weights=True)
    record = find_record(layout.record)
    first, span = layout.offset * layout.dtype.itemsize, span_of(layout.shape, layout.strides) * layout.dtype.itemsize
    if span > 0 and first + span > record.size_bytes:
        raise InvalidInputError(f"{str(source.path)!r} is damaged: {name!r} reaches past its storage")
    record.name = f"tensor {name!r}" if name else "a tensor"
    return StoredRows(source, record.start + first, layout.dtype, layout.shape, layout.strides, record)


def _read_archive(window: IO[bytes], source: SourceFile, start: int) -> tuple[Any, Callable[[str], Record]]:
    origin = str(source.path)
    with zipfile.ZipFile(window) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}  # All are in one folder.
    if "constants.pkl" in entries:
        raise InvalidInputError(f"{origin!r} is a TorchScript program; save its state_dict() with torch.save")
    records: dict[str, Record] = {}

    def find(name: str) -> Record:
        if name not in records:
            entry = entries[name]
            if entry.compress_type != zipfile.ZIP_STORED:
                raise InvalidInputError(
                    f"{origin!r} was compressed after torch.save wrote it; load it and save it again"
                )
            window.seek(entry.header_offset)
            header_bytes = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size)))
            records[name] = Record(
                f"its {name}", start + entry.header_offset + header_bytes, entry.file_size, entry.CRC
            )
        return records[name]

    def read(name: str) -> bytes:
        record = find(name)
        record.verify(source)
        window.seek(record.start - start)
        return window.read(record.size_bytes)

    if "byteorder" in entries and read("byteorder") != b"little":
        raise InvalidInputError(f"{origin!r} was saved on a big-endian machine")
    pickled = read("data.pkl")
    with unpickling(origin):
        return Unpickler(io.BytesIO(pickled)).load(), lambda key: find(f"data/{key}")


def _read_legacy(window: IO[bytes], source: SourceFile, start: int) -> tuple[Any, Callable[[str], Record]]:
    """Five pickles, and then each storage after its count of elements. There are no checksums."""
    origin = str(source.path)
    with unpickling(origin):
        if Unpickler(window).load() != _LEGACY_SIGNATURE:
            raise InvalidInputError(f"{origin!r} is a pickle, but not one that torch.save wrote")
        _version, machine = Unpickler(window).load(), Unpickler(window).load()
        if not machine["little_endian"]:
            raise InvalidInputError(f"{origin!r} was saved on a big-endian machine")
        unpickler = Unpickler(window)
        saved, keys = unpickler.load(), Unpickler(window).load()
        at, end = window.tell(), window.seek(0, io.SEEK_END)
        records = {}
        for key in keys:
            dtype, count = unpickler.storages[key]
            window.seek(at)
            records[key] = Record("", start + at + 8, count * dtype.itemsize, crc=0)
            at += 8 + records[key].size_bytes
            if at > end or int.from_bytes(window.read(8), "little") != count:
                raise InvalidInputError(f"{origin!r} is truncated or damaged")
    return saved, records.__getitem__
