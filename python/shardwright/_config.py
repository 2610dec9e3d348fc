"""A model config as plain dicts and lists, with the fields of the JSON file."""

import difflib
import enum
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from shardwright import _native
from shardwright._calls import interruptibly
from shardwright._errors import InvalidInputError, WrongTypeError

Config: TypeAlias = dict[str, Any]
Path: TypeAlias = str | os.PathLike[str]


def as_path(value: Any, name: str) -> str:
    if not isinstance(value, str | bytes | os.PathLike) or "\0" in os.fsdecode(value):
        raise WrongTypeError(f"{name} is {value!r}, but must be a path")
    return os.fsdecode(value)


def to_json(value: object) -> str:
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays.
        return value.tolist()
    raise InvalidInputError(f"{value!r} is not a number, a string, a list or a dict")


def complete(config: Mapping[str, Any]) -> Config:
    """A checked copy with `modules`, every default filled in, and each table's constraints on the table."""
    completed: Config = json.loads(interruptibly(_native.complete_config, to_json(config)))
    return completed


def list_tables(config: Config) -> Iterator[tuple[str, Config]]:
    """Each table of a completed config, after the path of its module."""
    for module in config["modules"]:
        for table in module["tables"]:
            yield module["path"], table


class TableIndex:
    """Finds the tables of a completed config by name, or by "<module path>/<name>"."""

    def __init__(self, config: Config) -> None:
        self._by_key: dict[str, list[Config]] = {}
        self._paths: dict[str, list[str]] = {}  # By name.
        for path, table in list_tables(config):
            self._by_key.setdefault(table["name"], []).append(table)
            self._by_key.setdefault(f"{path}/{table['name']}", []).append(table)
            self._paths.setdefault(table["name"], []).append(path)

    def find(self, key: str, argument: str) -> list[Config]:
        """There must be one."""
        if key in self._by_key:
            return self._by_key[key]
        wanted, _, name = str(key).rpartition("/")
        if (path := _native.match_wrapped_names([wanted], self._paths.get(name, [])).get(wanted)) is not None:
            return self._by_key[f"{path}/{name}"]
        nearest = difflib.get_close_matches(str(key), self._paths, n=1, cutoff=0)
        raise InvalidInputError(f"{argument}: the model has no table {key!r}; the nearest name is {nearest[0]!r}")
