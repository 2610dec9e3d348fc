"""Writes one of PyTorch's own checkpoints as Shardwright's."""

import os
import pathlib
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Unpack

from shardwright import _native
from shardwright._calls import entry_point
from shardwright._config import Config, Path, as_path, list_tables, to_json
from shardwright._describe import Model, Options, describe, is_module
from shardwright._errors import InvalidInputError
from shardwright._torch.block_rows import merge_ranks
from shardwright._torch.distributed_checkpoint import read_distributed_checkpoint
from shardwright._torch.safetensors_files import open_safetensors
from shardwright._torch.saved_file import read_saved_file
from shardwright._torch.stored_rows import SourceFile, prepare
from shardwright._torch.structures import METADATA_KEY, Foreign, flatten_state, note_left_out
from shardwright._torch.ties import Ties, with_tied_names
from shardwright._torch.weights import Weights, WrittenTable, keep_inputs, write_checkpoint

_INDEX_NAME = "model.safetensors.index.json"
_DYNAMIC_EMB_KEYS = "*_emb_keys.rank_*.world_size_*"


@entry_point
def convert(
    source: Path | Sequence[Path],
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
        source: A file of `torch.save`, or a list with that of each rank; a `torch.distributed.checkpoint` folder of
            any world size; or a safetensors file or index.
        model: What describes the tables: the model, which may be on the meta device; a config; or a config's path.
        path: The file to write.
        prefix: What precedes the model's own names, such as "model." in {"model": ..., "optimizer": ...}. Other
            tensors are left out. By default it is found from the tables' names.
        split, max_error, **options: As for `export`.
    """
    output, ties = pathlib.Path(as_path(path, "the file")), Ties()
    sources = [
        pathlib.Path(as_path(each, "the source")) for each in (source if isinstance(source, list | tuple) else [source])
    ]
    if not sources:
        raise InvalidInputError("the list of source files is empty")
    if is_module(model):
        from shardwright._torch.survey import Survey

        survey = Survey(model, modules=options.get("modules"))
        survey.check_for_file(use_saved_segments=True)
        model, ties = survey.description(), survey.ties
    config = describe(model, **options)
    keep_inputs(output, model, options.get("topology"))
    origin = os.fsencode(sources[0]).decode(errors="backslashreplace")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            files = [_read(each, output, pathlib.Path(scratch)) for each in sources]
        except OSError as error:
            raise InvalidInputError(f"cannot read {error.filename or origin!r}: {error.strerror}") from error
        values = merge_ranks(values for values, _ in files)
        rename = _renamer(config, ties, values, origin) if prefix is None else _under(prefix)
        own = {new: value for name, value in values.items() if (new := rename(name)) is not None}
        beside = [(name, value) for name, value in values.items() if rename(name) is None]
        note_left_out([f"{name!r} ({value.what})" for name, value in beside if isinstance(value, Foreign)], origin)
        _refuse_itep(own, origin)
        tensors, metadata = flatten_state(own, origin)
        tensors = with_tied_names(tensors, config, ties)
        for rows in tensors.values():
            prepare(rows)
        kept = {key: text for key, text in files[0][1].items() if key == METADATA_KEY}
        return write_checkpoint(
            config, Weights(tensors, origin, kept | metadata), output, split=split, max_error=max_error
        )


def _read(
    source: pathlib.Path, output: pathlib.Path, scratch: pathlib.Path
) -> tuple[Mapping[str, object], dict[str, str]]:
    """The values by name, and the metadata of a safetensors file."""
    _keep_source(output, source.iterdir() if source.is_dir() else [source])
    if source.is_dir():
        if dump := next(chain(source.glob(_DYNAMIC_EMB_KEYS), source.glob(f"*/{_DYNAMIC_EMB_KEYS}")), None):
            raise InvalidInputError(
                f"{str(dump)!r} is part of a DynamicEmb dump, which convert does not read; save each table's keys as "
                "its weight_id, and give it an id_map of kind 'keys'"
            )
        if (source / ".metadata").exists() or not (source / _INDEX_NAME).exists():
            return read_distributed_checkpoint(source, scratch), {}
        source /= _INDEX_NAME
    if not _native.SafetensorsFile.recognizes(source):
        return read_saved_file(SourceFile(source)), {}
    _keep_source(output, _native.SafetensorsFile(source).paths())
    weights = open_safetensors(source)
    return weights.tensors, weights.metadata


def _refuse_itep(names: Iterable[str], origin: str) -> None:
    if name := next((name for name in names if name.endswith("_itp_address_lookup")), None):
        raise InvalidInputError(
            f"{name!r} in {origin} is an ITEP map, which Shardwright does not apply; save it as its table's "
            "index_remapping, and state num_embeddings_post_pruning"
        )


def _keep_source(output: pathlib.Path, files: Iterable[Path]) -> None:
    if output.exists() and any(map(output.samefile, files)):
        raise InvalidInputError(f"{str(output)!r} is part of the source, and would be overwritten")


def _under(prefix: str) -> Callable[[str], str | None]:
    return lambda name: name.removeprefix(prefix) if name.startswith(prefix) else None


def _renamer(config: Config, ties: Ties, names: Iterable[str], origin: str) -> Callable[[str], str | None]:
    """Gives the model's own name for one of the source's, or None for what lies beside the model.

    The first table's weight shows where the model is. If no tensor is that, the quantizer will report it.
    """
    wanted = _names_of_first_table(config, ties)
    ends = tuple(f".{name.rpartition('.')[2]}" for name in wanted)
    candidates = [name for name in names if f".{name}".endswith(ends)]

    def certain(name: str) -> str:
        return _native.without_wrappers(name, only_certain=True)

    # "module" and "model" may be the user's own names, so a match that needs them dropped takes no more than it must.
    for bare, choose in ((str, max), (certain, max), (_native.without_wrappers, min)):
        targets = set(map(bare, wanted))
        found = set()
        for name in candidates:
            starts = [0, *(index + 1 for index, letter in enumerate(name) if letter == ".")]
            if matches := [start for start in starts if bare(name[start:]) in targets]:
                found.add(name[: choose(matches)])
        if len(found) > 1 and "" not in found:
            choices = " and ".join(map(repr, sorted(found)))
            raise InvalidInputError(f"{origin} holds the model under {choices}; choose one with prefix=")
        if found:
            under = _under(min(found))
            return under if bare is str else lambda name: (own := under(name)) and certain(own)  # noqa: B023
    return _under("")


def _names_of_first_table(config: Config, ties: Ties) -> list[str]:
    """Those of its weight, and of all that is tied to it."""
    tables = zip(list_tables(config), _native.tensor_names(to_json(config)), strict=True)
    path, table = next(list_tables(config))
    first = f"{path}/{table['name']}"
    tied = [rows for (path, table), (rows, *_) in tables if first in (f"{path}/{table['name']}", table.get("tied_to"))]
    return [name for rows in tied for name in rows if name.endswith(".weight")] + [
        tie.name for tie in ties.dense.get(first, ())
    ]
