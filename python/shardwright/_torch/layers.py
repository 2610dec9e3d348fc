"""All that a model's state_dict has apart from its tables: dense layers, and id maps that run in Python."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

import torch
from torch.utils import _pytree as pytree

from shardwright import _native
from shardwright._calls import warn
from shardwright._config import list_tables, to_json
from shardwright._errors import InvalidInputError, StateDictError
from shardwright._torch.collections import Collection, find_collections
from shardwright._torch.id_maps import find_id_maps
from shardwright._torch.stored_layers import StoredLayers, dense_state
from shardwright._torch.ties import Ties
from shardwright._torch.weights import prefix_of

DenseLayers: TypeAlias = Literal["load", "keep"]


def check_choice(dense_layers: object) -> None:
    if dense_layers not in (None, "load", "keep"):
        raise InvalidInputError(f"dense_layers is {dense_layers!r}, but must be 'load' or 'keep'")


class Layers:
    def __init__(self, model: torch.nn.Module, collections: Sequence[Collection], *ties: Ties) -> None:
        """A weight that is tied to a table is left out, since it follows the table."""
        self._model = model
        state = dense_state(model)
        self._metadata = state._metadata
        tied = {id(tie.tensor) for each in ties for dense in each.dense.values() for tie in dense}
        of_tables, kernels = _table_names(collections)
        self.entries: dict[str, Any] = {
            name: value
            for name, value in state.items()
            for bare in [_native.without_wrappers(name)]
            if id(value) not in tied and bare not in of_tables and not bare.startswith(kernels)
        }

    @classmethod
    def of(cls, model: torch.nn.Module) -> Self:
        """In a sharded model, a collection that is not sharded counts as a layer."""
        collections = find_collections(model)
        sharded = [found for found in collections if found.base is None]
        if not sharded:  # Its id maps are still its own.
            for _, table in list_tables({"modules": [found.config for found in collections]}):
                table.pop("id_map", None)
        return cls(model, sharded or collections, *{id(t := c.module._shared.ties): t for c in sharded}.values())

    def to_load(self, stored: StoredLayers, choice: DenseLayers | None) -> dict[str, Any]:
        """Reads and checks the entries that are to change together with the tables."""
        found = stored.find(list(self.entries))
        if choice == "load":
            if missing := [name for name in self.entries if name not in found]:
                raise InvalidInputError(
                    f"{stored.origin} lacks {len(missing)} of the model's entries, such as {missing[0]!r}"
                )
            return self._read(stored, found)

        of_maps = {id(t) for _, each in find_id_maps(self._model) for t in (*each.buffers(), *each.parameters())}
        maps = {name for name, value in self.entries.items() if id(value) in of_maps}
        if absent := maps - found.keys():
            warn(f"{stored.origin} lacks {min(absent)!r}, so that id map stays as it is; the new tables must fit it")
        always = {name: found[name] for name in found if name in maps or _is_meta(self.entries[name])}
        if choice is None:
            self._note_difference(stored, {name: found[name] for name in found if name not in always})
        return self._read(stored, always)

    def _note_difference(self, stored: StoredLayers, kept: Mapping[str, str]) -> None:
        try:
            name = self.first_difference((name, stored.read(stored_name)) for name, stored_name in kept.items())
            reason = name and f"{name!r} differs in {stored.origin}"
        except InvalidInputError as error:  # It is not needed, so it may be damaged.
            reason = str(error)
        if reason:
            warn(f"the model keeps its dense layers, though {reason}; pass dense_layers='load' or dense_layers='keep'")

    def _read(self, stored: StoredLayers, names: Mapping[str, str]) -> dict[str, Any]:
        values = {name: stored.read(stored_name) for name, stored_name in names.items()}
        for name, value in values.items():
            if isinstance(old := self.entries[name], torch.Tensor) and getattr(value, "shape", None) != old.shape:
                raise InvalidInputError(f"{name!r} in {stored.origin} is not a tensor of shape {list(old.shape)}")
        return values

    def first_difference(self, values: Iterable[tuple[str, Any]]) -> str | None:
        return next((name for name, value in values if not _is_same(self.entries[name], value)), None)

    def write(self, values: Mapping[str, Any]) -> None:
        """Through `load_state_dict`, since packed layers and id maps do more than copy. Meta tensors go to the CPU."""
        for name in values:
            old: Any = self.entries.get(name)
            if _is_meta(old):
                new = torch.empty_like(old, device="cpu", dtype=values[name].dtype)
                is_parameter = isinstance(old, torch.nn.Parameter)
                # The object stays, so layers that shared it still do.
                torch.utils.swap_tensors(old, torch.nn.Parameter(new, old.requires_grad) if is_parameter else new)
        state: Any = OrderedDict((name, values.get(name, old)) for name, old in self.entries.items())
        state._metadata = self._metadata
        tensors = [old for old in self.entries.values() if isinstance(old, torch.Tensor)]
        try:
            with torch.inference_mode(any(tensor.is_inference() for tensor in tensors)):
                self._model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise StateDictError(str(error)) from error


def _table_names(collections: Sequence[Collection]) -> tuple[set[str], tuple[str, ...]]:
    """Without wrappers: the names of the tables' tensors, and the prefixes of id maps and kernels' state."""
    of_tables, kernels = set(), []
    for collection in collections:
        for path in collection.paths if collection.base is not None else ():
            tables = _native.tensor_names(to_json({"modules": [collection.config | {"path": path}]}))
            of_tables |= {_native.without_wrappers(name) for parts in tables for names in parts for name in names}
            kernels.append(f"{prefix_of(_native.without_wrappers(path))}tbes.")
        if collection.states_id_maps:
            kernels.append(prefix_of(_native.without_wrappers(collection.maps_path)))
    return of_tables, tuple(kernels)


def _is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _is_same(old: Any, new: Any) -> bool:
    """Whether loading `new` would change nothing."""
    (old_leaves, old_tree), (new_leaves, new_tree) = pytree.tree_flatten(old), pytree.tree_flatten(new)
    return old_tree == new_tree and all(map(_is_same_leaf, old_leaves, new_leaves))


def _is_same_leaf(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        return old is new or (isinstance(old, bool | int | float | str) and type(new) is type(old) and old == new)
    if old.is_quantized or new.is_quantized:
        return bool(old.is_quantized == new.is_quantized and old.equal(new))
    if old.shape != new.shape or old.is_meta or torch.strided != old.layout or torch.strided != new.layout:
        return False
    old_bytes, new_bytes = (t.detach().to(old).flatten().contiguous().view(torch.uint8) for t in (old, new))
    return bool(old_bytes.equal(new_bytes))  # As bytes, NaN equals itself.
