"""`load_state_dict` for sharded tables.

PyTorch visits one module at a time. Each collection notes its tensors, and hooks on the model load them all at once.
"""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardwright import _native
from shardwright._calls import entry_point
from shardwright._config import Config, list_tables, to_json
from shardwright._errors import InvalidInputError, StateDictError
from shardwright._torch.shared_engine import SharedEngine
from shardwright._torch.ties import read_dense_ties, write_dense_ties
from shardwright._torch.weights import LiveRows, Rows, Weights, as_rows, resident_rows


@dataclass
class _Load:
    """One call of `load_state_dict`."""

    model: torch.nn.Module
    missing_keys: list[str]  # The call's own list, by which it is known.
    keys: set[str]  # All that it was given, from the model down.
    given: dict[SharedEngine, dict[str, Rows]] = field(default_factory=dict)


_current = threading.local()


def load_together(model: torch.nn.Module) -> None:
    """Makes `model.load_state_dict` build the tables once, and not once for each collection."""
    if _finish not in model._load_state_dict_post_hooks.values():
        model.register_load_state_dict_pre_hook(_begin)
        model.register_load_state_dict_post_hook(_finish)


def _begin(
    model: torch.nn.Module,
    state: Mapping[str, Any],
    prefix: str,
    _metadata: Any,
    _strict: bool,
    missing: list[str],
    *_: Any,
) -> None:
    if _load_of(missing) is None:
        _current.load = _Load(model, missing, {key.removeprefix(prefix) for key in state})


def _finish(model: torch.nn.Module, incompatible: Any) -> None:
    if (load := _load_of(incompatible.missing_keys)) is not None and load.model is model:
        _current.load = None
        for shared, given in load.given.items():
            _load_tables(shared, given, load.keys)


def _load_of(missing_keys: list[str]) -> _Load | None:
    load: _Load | None = getattr(_current, "load", None)
    return load if load is not None and load.missing_keys is missing_keys else None


def take_tables(
    shared: SharedEngine, path: str, held: str, state: Mapping[str, Any], prefix: str, missing_keys: list[str]
) -> set[str]:
    """Loads the tensors of the collection at `path` that start with `held`, which `state` calls `prefix`.

    Returns the keys that were used.
    """

    def key_of(name: str) -> str:
        return prefix + name.removeprefix(held)

    given: dict[str, Any] = {}
    has_remapping = set() if shared.is_spread else set(resident_rows(shared.live))
    for rows, remapping, *others in _native.tensor_names(to_json(_alone(shared, path))):
        for names in (names for names in (rows, remapping, *others) if names[0].startswith(held)):
            found = {name: state[key_of(name)] for name in names if key_of(name) in state}
            given |= found
            is_optional = names[0] not in has_remapping if names is remapping else names[0].endswith("_hash_zch_bucket")
            if not found and not is_optional:
                missing_keys.append(key_of(names[0]))
    if given and shared.is_spread:
        raise StateDictError(
            f"the tables of {path!r} are spread over processes, and got their weights when they were sharded; leave "
            "them out of the state_dict"
        )
    if not_tensors := [key_of(name) for name, value in given.items() if not isinstance(value, torch.Tensor)]:
        raise StateDictError(f"{not_tensors[0]!r} in the state_dict is not a tensor")
    if (load := _load_of(missing_keys)) is None:
        _load_tables(shared, as_rows(given), ())
    else:
        load.given.setdefault(shared, {}).update(as_rows(given))
    return set(map(key_of, given))


def _alone(shared: SharedEngine, path: str) -> Config:
    module = shared.modules[path]
    return {"modules": [module | {"tables": [table | {"tied_to": None} for table in module["tables"]]}]}


@entry_point
def _load_tables(shared: SharedEngine, given: Mapping[str, Rows], keys: Collection[str]) -> None:
    """`keys` show which tied layers PyTorch has loaded."""
    layers = {t: tie for t, dense in shared.ties.dense.items() for tie in dense if tie.name in keys}
    if not given and not layers:
        return
    try:
        shared.refuse_ties_across_processes(layers)
        tensors, changed = _overlay(shared, given, {table: tie.tensor for table, tie in layers.items()})
        shared.ties.refuse_loose(
            t for t in changed if (other := shared.ties.loose.get(t)) not in changed and other not in keys
        )
        weights = Weights(tensors, "the state_dict")
        stale = {table: dense for table, dense in shared.ties.dense.items() if table in changed and table not in layers}
        floats = {
            tie.name: changed[t] for t, dense in stale.items() for tie in dense if changed[t].dtype.is_floating_point
        }
        values = read_dense_ties(Weights(tensors | floats, weights.origin), shared.config, stale)
        shared.load_anew(weights)
    except InvalidInputError as error:
        raise StateDictError(str(error)) from None
    write_dense_ties(stale, values)


def _overlay(
    shared: SharedEngine, given: Mapping[str, Rows], layers: Mapping[str, torch.Tensor]
) -> tuple[dict[str, Rows], dict[str, Rows]]:
    """The given tensors, with the serving ones for all that was not given; and the new weight of each changed table.

    As in PyTorch, of several values for one tie the last counts.
    """
    resident = resident_rows(shared.live)
    tensors: dict[str, Rows] = {}
    changed: dict[str, Rows] = {}

    def among(source: Mapping[str, Rows], names: list[str]) -> dict[str, Rows]:
        return {name: source[name] for name in names if name in source}

    for group in _tied_groups(shared.config):
        for _, (_, *others) in group:
            for names in others:
                tensors |= among(given, names) or among(resident, names)
        first, (row_names, *_) = group[0]
        new = [found for _, (names, *_) in group if (found := among(given, names))]
        if not new and first in layers:
            new = [{row_names[0]: LiveRows(first, layers[first])}]
        tensors |= new[-1] if new else among(resident, row_names)
        if new:
            changed |= {table: next(iter(new[-1].values())) for table, _ in group}
    return tensors, changed


def _tied_groups(config: Config) -> Iterator[list[tuple[str, list[list[str]]]]]:
    """Each table's full name and the names of its tensors. A table that is not tied is a group by itself."""
    groups = defaultdict(list)
    for (path, table), names in zip(list_tables(config), _native.tensor_names(to_json(config)), strict=True):
        name = f"{path}/{table['name']}"
        groups[table.get("tied_to", name)].append((name, names))
    return iter(groups.values())
