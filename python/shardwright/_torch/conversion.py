"""Writes one of PyTorch's own checkpoints as Shardwright's."""

import os
import pathlib
from collections.abc import Mapping
from typing import Unpack

from shardwright._config import Config, Path, list_tables
from shardwright._describe import Model, Options, describe
from shardwright._errors import InvalidInputError
from shardwright._torch.distributed_checkpoint import read_distributed_checkpoint
from shardwright._torch.saved_file import SourceFile, read_saved_file
from shardwright._torch.weights import Rows, Weights, WrittenTable, keep_inputs, write_checkpoint


def convert(
    source: Path,
    model: Model,
    path: Path,
    *,
    prefix: str | None = None,
    split: bool = False,
    max_error: float | None = None,
    **options: Unpack[Options],
) -> list[WrittenTable]:
    """As `export`, but the tensors come from disk, a few rows at a time. No code in the source is ever run.

    Args:
        source: A state_dict that `torch.save` wrote, or a `torch.distributed.checkpoint` folder of any world size.
        model: What describes the tables: the model, which may be on the meta device; a config; or a config's path.
        path: The file to write.
        prefix: What precedes the model's own names, such as "model." in {"model": ..., "optimizer": ...}. Other
            tensors are left out. By default it is found from the tables' names.
        split, max_error, **options: As for `export`.
    """
    config = describe(model, **options)
    keep_inputs(path, model, options.get("topology"))
    source, output = pathlib.Path(source), pathlib.Path(path)
    try:
        if output.exists() and any(map(output.samefile, source.iterdir() if source.is_dir() else [source])):
            raise InvalidInputError(f"{str(output)!r} is part of the source, and would be overwritten")
        tensors = read_distributed_checkpoint(source) if source.is_dir() else read_saved_file(SourceFile(source))
    except OSError as error:
        raise InvalidInputError(f"cannot read {error.filename or str(source)!r}: {error.strerror}") from error
    origin = os.fsencode(source).decode(errors="backslashreplace")
    if prefix is None:
        prefix = _find_prefix(config, tensors, origin)
    own = {name.removeprefix(prefix): rows for name, rows in tensors.items() if name.startswith(prefix)}
    return write_checkpoint(config, Weights(own, origin), output, split=split, max_error=max_error)


def _find_prefix(config: Config, tensors: Mapping[str, Rows], origin: str) -> str:
    """Empty if no tensor is the first table's, which the quantizer will then report."""
    path, table = next(list_tables(config))
    holders = ("embedding_bags", "embeddings", "_embedding_bag_collection.embedding_bags")
    endings = [f".{path}.{holder}.{table['name']}.weight".replace("..", ".", not path) for holder in holders]
    found = {name[: len(name) + 1 - len(end)] for name in tensors for end in endings if f".{name}".endswith(end)}
    if "" in found or not found:
        return ""
    if len(found) > 1:
        choices = " and ".join(map(repr, sorted(found)))
        raise InvalidInputError(f"{origin} holds the model under {choices}; choose one with prefix=")
    return found.pop()
