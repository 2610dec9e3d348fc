"""Chooses which of a model's nn.EmbeddingBag and nn.Embedding modules are sharded, and describes each."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardwright import _native
from shardwright._config import Config
from shardwright._errors import InvalidInputError
from shardwright._torch.collections import Collection
from shardwright._torch.kinds import PLAIN_BAG, PLAIN_KINDS, plain_base_of
from shardwright._torch.weights import prefix_of

ROOT_PATH = "model"  # A table needs a path. Names match with this part or without it.


def with_paths(model: torch.nn.Module) -> torch.nn.Module:
    """The model or, if that is itself one plain table, a module around it."""
    is_table = plain_base_of(model) is not None or getattr(model, "module_config", {}).get("kind") in PLAIN_KINDS
    return torch.nn.ModuleDict({ROOT_PATH: model}) if is_table else model


def find_plain_tables(model: torch.nn.Module, collections: Sequence[Collection]) -> list[Collection]:
    """All that are outside the collections."""
    found: dict[torch.nn.Module, Collection] = {}
    for path, module in _walk(model, "", {each.module for each in collections}):
        if (base := plain_base_of(module)) is not None:
            found.setdefault(module, Collection(module, _describe(module, path, base.kind))).paths.append(path)
    return list(found.values())


def choose_plain_tables(
    model: torch.nn.Module, collections: Sequence[Collection], globs: object, planned: set[str]
) -> list[Collection]:
    """Those that `globs` or the plan name. Without either, in a model with no collection, all that can be."""
    tables = find_plain_tables(model, collections)
    if globs is None and not planned and all(each.config["kind"] in PLAIN_KINDS for each in collections):
        of_other_layers = _memory_of_other_layers(model)
        return [t for t in tables if _mode(t.module) != "max" and _memory(t.module.weight) not in of_other_layers]

    patterns = [globs] if isinstance(globs, str) else [] if globs is None else globs
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(each, str) for each in patterns):
        raise InvalidInputError(f"modules is {globs!r}, but must be a list of globs over the paths of modules")
    matches: dict[str, list[Collection]] = defaultdict(list)
    for table in [*collections, *tables]:
        names = {name for path in table.paths for name in (path, _native.without_wrappers(path))}
        for pattern in patterns:
            if any(fnmatch.fnmatchcase(name, pattern) for name in names):
                matches[pattern].append(table)
    if unmatched := [pattern for pattern in patterns if pattern not in matches]:
        raise InvalidInputError(f"modules has {unmatched[0]!r}, which matches no nn.EmbeddingBag or nn.Embedding")
    named = {table.module for each in matches.values() for table in each}
    chosen = [t for t in tables if t.module in named or _native.without_wrappers(t.paths[0]) in planned]
    for table in chosen:
        if _mode(table.module) == "max":
            raise InvalidInputError(f"{table.paths[0]!r} has mode='max', but Shardwright pools by sum or mean")
    return chosen


def _walk(module: torch.nn.Module, path: str, skipped: set[torch.nn.Module]) -> Iterator[tuple[str, Any]]:
    if module not in skipped:
        yield path, module
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk(child, prefix_of(path) + name, skipped)


def _mode(module: Any) -> str | None:
    return getattr(module, "mode", None)


def _describe(module: Any, path: str, kind: str) -> Config:
    rows, dim = module.weight.shape
    name = _native.without_wrappers(path, only_certain=True) or path
    table = {"name": name, "num_embeddings": rows, "embedding_dim": dim, "feature_names": [name]}
    if kind == PLAIN_BAG:
        table |= {"pooling": module.mode.upper(), "is_weighted": module.mode == "sum"}
    return {"path": path, "kind": kind, "tables": [table]}


def _memory(tensor: torch.Tensor) -> int:
    has_storage = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return id(tensor) if tensor.is_meta or not has_storage else int(tensor.untyped_storage().data_ptr())


def _memory_of_other_layers(model: torch.nn.Module) -> set[int]:
    others = (module for module in model.modules() if plain_base_of(module) is None)
    return {_memory(t) for module in others for t in (*module.parameters(False), *module.buffers(False))}
