"""Tensors outside the collections that are a table's weight, such as that of a tied output layer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardwright import _native
from shardwright._calls import interruptibly
from shardwright._config import Config, list_tables, to_json
from shardwright._errors import InvalidInputError
from shardwright._torch.weights import Rows, Weights


@dataclass(frozen=True)
class DenseTie:
    """It stays in its layer, as floats, and is written whenever the table is."""

    name: str  # In the model's state_dict.
    holder: dict[str, Any]  # The layer's parameters or buffers. Moving or loading the layer may replace the tensor.
    key: str

    @property
    def tensor(self) -> Any:
        return self.holder[self.key]


@dataclass
class Ties:
    """Tables go by "<module path>/<name>"."""

    groups: list[list[str]] = field(default_factory=list)  # Tables that have one weight, in the config's order.
    dense: dict[str, list[DenseTie]] = field(default_factory=dict)  # Each table of a group has the same.
    # What shares memory with a table in a way that cannot be kept: a part of it, the same rows in another type,
    # or a compiled layer.
    loose: dict[str, str] = field(default_factory=dict)

    def loosen_untied(self, config: Config) -> None:
        """`describe` unties tables that cannot be one."""
        owners = {f"{path}/{table['name']}": table.get("tied_to") for path, table in list_tables(config)}
        for group in self.groups:
            if apart := [name for name in group[1:] if owners[name] != group[0]]:
                self.loose |= dict.fromkeys(group, apart[0]) | dict.fromkeys(apart, group[0])

    def refuse_loose(self, tables: Iterable[str]) -> None:
        for table in tables:
            if table in self.loose:
                raise InvalidInputError(
                    f"table {table!r} shared its weight with {self.loose[table]!r}, which has another type or shape, "
                    "or is compiled in, and would keep the old values; shard or package the model again with the new "
                    "weights"
                )


def with_tied_names(tensors: Mapping[str, Rows], config: Config, ties: Ties) -> dict[str, Rows]:
    """A file may hold a tie once, under the table's name or the layer's. The result has a float tensor under both."""
    result = dict(tensors)
    if not ties.dense:
        return result
    names = _weight_names(config)
    wanted = [tie.name for each in ties.dense.values() for tie in each] + [n for t in ties.dense for n in names[t]]
    stored = _native.match_wrapped_names(wanted, list(tensors))

    def find(candidates: Iterable[str]) -> Rows | None:
        return next((tensors[stored.get(name, name)] for name in candidates if stored.get(name, name) in tensors), None)

    for table, dense in ties.dense.items():
        group = next((group for group in ties.groups if table in group), [table])
        of_table, of_layer = find(name for each in group for name in names[each]), find(tie.name for tie in dense)
        if of_table is None and of_layer is not None:
            result[names[table][0]] = of_layer
        floats = of_layer or (of_table if of_table is not None and of_table.dtype.is_floating_point else None)
        for tie in dense:
            if (rows := find([tie.name]) or floats) is not None and (tie.name not in stored):
                result[tie.name] = rows
    return result


def _weight_names(config: Config) -> dict[str, list[str]]:
    tables = zip(list_tables(config), _native.tensor_names(to_json(config)), strict=True)
    return {f"{path}/{t['name']}": [n for n in rows if n.endswith(".weight")] for (path, t), (rows, *_) in tables}


def read_dense_ties(weights: Weights, config: Config, ties: Mapping[str, list[DenseTie]]) -> dict[str, torch.Tensor]:
    """By name, their new values: the floats that `weights` has under that name, or else the table's, dequantized."""
    if not ties:
        return {}
    stored = _native.match_wrapped_names([tie.name for each in ties.values() for tie in each], list(weights.tensors))
    values = {}
    for index, (path, table) in enumerate(list_tables(config)):
        for tie in ties.get(f"{path}/{table['name']}", ()):
            if tie.name in values:
                continue
            rows = weights.tensors.get(stored.get(tie.name, tie.name))
            if rows is None:
                values[tie.name] = torch.from_dlpack(interruptibly(_native.dequantize, to_json(config), index, weights))
            elif tuple(rows.shape) == tuple(tie.tensor.shape) and rows.dtype.is_floating_point:
                values[tie.name] = interruptibly(rows.read, 0, rows.shape[0])
            else:
                raise InvalidInputError(
                    f"{tie.name!r} in {weights.origin} is {rows.dtype} {list(rows.shape)}, but the model's is "
                    f"{tie.tensor.dtype} {list(tie.tensor.shape)}"
                )
    return values


def write_dense_ties(ties: Mapping[str, list[DenseTie]], values: Mapping[str, torch.Tensor]) -> None:
    made: dict[int, torch.Tensor] = {}  # For tensors on the meta device. Layers that shared one still do.
    for tie, old in {tie.name: (tie, tie.tensor) for each in ties.values() for tie in each}.values():
        if not old.is_meta:
            with torch.inference_mode(old.is_inference()):
                old.data.copy_(values[tie.name])
            continue
        if id(old) not in made:
            new = values[tie.name].to(old.dtype, copy=True)
            made[id(old)] = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
        tie.holder[tie.key] = made[id(old)]


def update_dense_ties(ties: Iterable[DenseTie], ids: torch.Tensor, rows: torch.Tensor) -> None:
    """The engine has checked the ids. As there, the last row of an id counts."""
    last = {row_id: index for index, row_id in enumerate(ids.tolist())}
    for tie in ties:
        with torch.inference_mode(tie.tensor.is_inference()):
            tie.tensor.data[list(last)] = rows[list(last.values())].to(tie.tensor)
