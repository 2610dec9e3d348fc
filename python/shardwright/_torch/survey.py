"""Everything in a model that bears on its tables: the collections, their ties, and the tables that stay unsharded."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from shardwright import _native
from shardwright._calls import warn
from shardwright._config import Config, complete, list_tables
from shardwright._description import Description
from shardwright._errors import InvalidInputError
from shardwright._plan import Plan
from shardwright._torch.attachments import has_forward_hooks
from shardwright._torch.collections import Collection, find_collections, why_fused_stays
from shardwright._torch.find_ties import find_ties
from shardwright._torch.id_maps import MAPS, find_id_maps
from shardwright._torch.kinds import base_of
from shardwright._torch.modules import ShardedIdMaps
from shardwright._torch.plain_tables import choose_plain_tables, with_paths
from shardwright._torch.sharded_module import ShardedCollection
from shardwright._torch.weights import prefix_of

_PLAIN_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag, torch.ao.nn.quantized.Embedding)
_MOST_LISTED = 10


class Survey:
    def __init__(self, model: torch.nn.Module, plan: Plan | None = None, modules: object = None) -> None:
        """A fused collection that `plan` leaves out stays as it is. `modules` is the option of that name."""
        if not isinstance(model, torch.nn.Module):
            raise InvalidInputError(f"the model is a {type(model).__name__}, but must be a torch.nn.Module")
        self.model = model = with_paths(model)
        self.collections = find_collections(model)
        planned = set() if plan is None else set(map(_native.without_wrappers, plan.plan))
        plain = choose_plain_tables(model, self.collections, modules, planned)
        if plan is not None:
            self.collections = [
                found
                for found in self.collections
                if not (found.base and found.base.is_fused) or _native.without_wrappers(found.paths[0]) in planned
            ]
        self.collections += plain
        if not self.collections:
            others = "".join(f"; {other}" for other in self._unsharded[:_MOST_LISTED])
            raise InvalidInputError(
                f"the {type(model).__name__} has no EmbeddingBagCollection or other table to shard{others}"
            )
        self.ties = find_ties(self.collections, self._outside)

    def description(self) -> Description:
        """Warns of the tables that it leaves out."""
        if others := self._unsharded:
            more = f"; and {len(others) - _MOST_LISTED} more" if len(others) > _MOST_LISTED else ""
            warn(f"some tables are not quantized or sharded: {'; '.join(others[:_MOST_LISTED])}{more}")
        config: Config = complete({"modules": [found.config for found in self.collections]})
        quantized = {(path, t["name"]): t["data_type"] for path, t in list_tables(config) if "data_type" in t}
        return Description(config, quantized, self.ties.groups)

    def refuse_altered_tables(self) -> None:
        for collection in self.collections:
            collection.refuse_altered_tables()

    def check_for_file(self, *, warns_of_hooks: bool = True, use_saved_segments: bool = False) -> None:
        """A file holds a model's weights and config, and none of its code. So the config then states every id map."""
        self.refuse_altered_tables()
        stated = set()
        for collection in self.collections:
            own = [f"collection {collection.paths[0]!r}"] if has_forward_hooks(collection.module) else []
            for label in own + collection.hooked_tables() if warns_of_hooks else ():
                warn(f"{label} has forward hooks, which a checkpoint cannot hold; lookups from it alone go without")
            maps = None if collection.wrapper is None else getattr(collection.wrapper, MAPS)
            if maps is None or isinstance(maps, ShardedIdMaps):
                continue
            if reason := collection.why_id_maps_need_python():
                raise InvalidInputError(
                    f"a file cannot hold the managed collision of {collection.maps_path!r}, because {reason}; serve "
                    "the model from Python, with shard_quant_model"
                )
            collection.state_id_maps(use_saved_segments)
            stated |= set(maps.modules())
        for path, module in find_id_maps(self.model):
            if module not in stated:
                warn(
                    f"{path!r} maps ids to rows in Python; the command and the C++ library will take rows, not raw ids"
                )

    @functools.cached_property
    def _outside(self) -> list[tuple[str, Any]]:
        """The paths and modules of all that will still be there once the collections are replaced."""
        replaced: dict[object, Collection] = {found.module: found for found in self.collections}

        def walk(module: Any, path: str) -> Iterator[tuple[str, Any]]:
            yield path, module
            own = base.own_names if module in replaced and (base := replaced[module].base) else frozenset()
            for name, child in module._modules.items():
                if child is not None and name not in own:
                    yield from walk(child, prefix_of(path) + name)

        return list(walk(self.model, ""))

    @functools.cached_property
    def _unsharded(self) -> list[str]:
        replaced = {found.module for found in self.collections}
        registered = {module for _, module in self._outside}
        notes: dict[str, str] = {}
        for path, module in self._outside:
            base = base_of(module)
            if module in replaced:
                continue
            if base is not None and base.is_fused:
                reason = why_fused_stays(module, base) or "the plan leaves it out"
                notes.setdefault(path, f"{path!r} is a {type(module).__name__}, and {reason}")
            elif _is_table(module):
                notes.setdefault(
                    path, f"{path!r} is a {type(module).__name__} outside any collection, which modules= does not name"
                )
            for name, held in _held_modules(module):
                if held in replaced or (held not in registered and any(map(_holds_tables, held.modules()))):
                    place = prefix_of(path) + name
                    notes[place] = f"{place!r} keeps a {type(held).__name__} outside PyTorch's tree of modules"
        return list(notes.values())


def _is_table(module: torch.nn.Module) -> bool:
    is_fbgemm = "embedding_specs" in vars(module) or type(module).__name__ == "DenseTableBatchedEmbeddingBagsCodegen"
    return isinstance(module, _PLAIN_TABLES) or is_fbgemm


def _holds_tables(module: torch.nn.Module) -> bool:
    return _is_table(module) or base_of(module) is not None or isinstance(module, ShardedCollection)


def _held_modules(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Those in plain lists and dicts, or behind bound methods. Replacing a collection does not reach them."""
    if base_of(module) is not None or "_orig_mod" in module._modules:
        return
    for name, value in vars(module).items():
        if name == "_modules":
            continue
        items = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else [value]
        )
        for item in items:
            held = item.__self__ if type(item).__name__ == "method" else item
            if isinstance(held, torch.nn.Module):
                yield name, held
