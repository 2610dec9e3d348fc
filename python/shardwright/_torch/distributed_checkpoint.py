"""Reads a `torch.distributed.checkpoint` folder, a few rows at a time, with no process group.

The folder's metadata lists the blocks that each tensor was saved in, and the file and range of each. A block is a
`torch.save` archive of its own, or an entry of one safetensors file at the end of its rank's file.
"""

import functools
import itertools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from shardwright._errors import Error, InvalidInputError, UnavailableError
from shardwright._torch.block_rows import Block, BlockRows, merge_ranks
from shardwright._torch.safetensors_files import TORCH_TYPES, read_safetensors_shards, saved_offsets, torch_shape
from shardwright._torch.saved_file import ZIP_SIGNATURE, read_saved_file
from shardwright._torch.saved_layouts import Unpickler, unpickling
from shardwright._torch.stored_rows import SourceFile, StoredRows, Window
from shardwright._torch.weights import Rows

_ZSTD_SIGNATURE = b"\x28\xb5\x2f\xfd"
_MAX_HEADER_BYTES = 100_000_000  # Of safetensors.


def read_distributed_checkpoint(folder: Path, scratch: Path) -> dict[str, object]:
    """Compressed blocks are unpacked into `scratch`, which must stay while they are read."""
    # Ranks that save without collectives each write metadata of their own.
    paths = [folder / ".metadata"] if (folder / ".metadata").is_file() else sorted(folder.glob("__*.metadata"))
    if not paths:
        if shards := sorted(folder.glob("*.safetensors")):
            return read_safetensors_shards(shards)
        raise InvalidInputError(f"{str(folder)!r} has no .metadata, so it is not a finished distributed checkpoint")
    reader = _Folder(folder, scratch)
    return merge_ranks(reader.list_values(path) for path in paths)


class _Folder:
    def __init__(self, path: Path, scratch: Path) -> None:
        self._path, self._scratch = path, scratch
        self._unpacked = itertools.count()
        self._sources: dict[str, SourceFile] = {}
        self._last_offsets: dict[str, int] = {}  # By file, that of its last block.
        self._headers: dict[str, tuple[int, Any]] = {}

    def list_values(self, metadata_path: Path) -> dict[str, object]:
        with metadata_path.open("rb") as file:
            try:
                with unpickling(str(metadata_path)):
                    metadata = Unpickler(file).load().state
                    places = {
                        (key.state["fqn"], key.state.get("offset")): self._checked(place.state)
                        for key, place in metadata["storage_data"].items()
                    }
                    values: dict[str, object] = {}
                    for name, entry in metadata["state_dict_metadata"].items():
                        values |= (
                            {name: self._tensor(name, entry.state, places)}
                            if entry.state
                            else self._pickled(name, places[name, None])
                        )
                    return values
            except InvalidInputError as error:
                if str(metadata_path) not in str(error):
                    raise
                raise InvalidInputError(
                    f"{str(metadata_path)!r} is not the metadata of a distributed checkpoint"
                ) from error

    def _checked(self, place: dict[str, Any]) -> dict[str, Any]:
        name = place["relative_path"]
        if Path(name).name != name:
            raise InvalidInputError(f"{str(self._path)!r} puts a block outside itself, in {name!r}")
        if name not in self._sources:
            self._sources[name] = SourceFile(self._path / name)
        self._last_offsets[name] = max(self._last_offsets.get(name, 0), place["offset"])
        return place

    def _pickled(self, name: str, place: dict[str, Any]) -> dict[str, object]:
        return {f"{name}.{key}" if key else name: value for key, value in self._read_archive(place).items()}

    def _tensor(self, name: str, entry: dict[str, Any], places: dict[Any, Any]) -> BlockRows:
        blocks = []
        for chunk in entry["chunks"]:
            offsets, sizes = (tuple(map(int, chunk.state[key])) for key in ("offsets", "sizes"))
            if 0 not in sizes:
                blocks.append(
                    Block(offsets, sizes, functools.partial(self._open, name, offsets, places[name, offsets]))
                )
        dtype, *_ = entry["properties"].state
        if not isinstance(dtype, torch.dtype):
            raise ValueError("a tensor has no type")
        return BlockRows(name, dtype, tuple(map(int, entry["size"])), blocks)

    def _open(self, name: str, offsets: tuple[int, ...], place: dict[str, Any]) -> Rows:
        source = self._sources[place["relative_path"]]
        rows = self._in_safetensors(name, offsets, place["relative_path"]) or self._read_archive(place).get("")
        if not isinstance(rows, StoredRows):
            raise InvalidInputError(f"{str(source.path)!r} does not hold its block of {name!r}")
        return rows

    def _read_archive(self, place: dict[str, Any]) -> dict[str, object]:
        source, start, size = self._sources[place["relative_path"]], place["offset"], place["length"]
        if descriptors := place.get("transform_descriptors"):
            return read_saved_file(self._unpack(source, start, size, descriptors))
        return read_saved_file(source, start, size)

    def _unpack(self, source: SourceFile, start: int, size: int, descriptors: Sequence[str]) -> SourceFile:
        from torch.distributed.checkpoint._extension import ExtensionRegistry

        try:
            extensions = ExtensionRegistry().from_descriptor_list(descriptors)
        except ValueError as error:  # It is not one of PyTorch's, or its package is not installed.
            raise InvalidInputError(
                f"{str(source.path)!r} needs the extensions {list(descriptors)}: {error}"
            ) from error
        path = self._scratch / str(next(self._unpacked))
        with source.open() as file:
            stream: Any = Window(file, start, size)
            for extension in extensions:
                stream = extension.transform_from(stream)
            try:
                with path.open("wb") as unpacked:
                    shutil.copyfileobj(stream, unpacked)
            except OSError as error:
                raise UnavailableError(
                    f"cannot unpack a block into {str(self._scratch)!r}: {error.strerror}"
                ) from error
            except Exception as error:
                if isinstance(error, Error) or type(error).__name__ != "ZstdError":
                    raise
                raise InvalidInputError(f"{str(source.path)!r} is damaged: {error}") from error
        return SourceFile(path)

    def _in_safetensors(self, name: str, offsets: tuple[int, ...], file_name: str) -> StoredRows | None:
        """None if the file holds archives."""
        source = self._sources[file_name]
        with unpickling(str(source.path)):
            if file_name not in self._headers:
                self._headers[file_name] = _find_header(source, self._last_offsets[file_name])
            data_start, header = self._headers[file_name]
            if header is None:
                return None
            entry = header[name]
            if saved_offsets(header.get("__metadata__", {}), name, len(offsets)) != offsets:
                raise InvalidInputError(
                    f"{str(source.path)!r} lacks a block of {name!r}: PyTorch's safetensors format keeps one block "
                    "of a tensor for each rank; save the checkpoint in the default format"
                )
            dtype, shape = TORCH_TYPES[entry["dtype"]], torch_shape(entry["dtype"], entry["shape"])
            strides = torch.empty(shape, device="meta").stride()
            return StoredRows(source, data_start + int(entry["data_offsets"][0]), dtype, shape, strides)


def _find_header(source: SourceFile, last_offset: int) -> tuple[int, Any]:
    """In the safetensors format no block takes room of its own, apart from an extension's empty frame."""
    with source.open() as file:
        file.seek(last_offset)
        start = file.read(64)
        brace = start.find(b'{"__metadata__"' if start.startswith(_ZSTD_SIGNATURE) else b'{"', 8)
        if start.startswith(ZIP_SIGNATURE) or brace < 0:
            return 0, None
        file.seek(last_offset + brace)
        size = min(int.from_bytes(start[brace - 8 : brace], "little"), _MAX_HEADER_BYTES)
        return last_offset + brace + size, json.loads(file.read(size))
