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


def find_tables(config: Config, key: str, argument: str) -> list[Config]:
    """The tables that have this name, or this "<module path>/<name>". There must be one."""
    found = [table for path, table in list_tables(config) if key in (table["name"], f"{path}/{table['name']}")]
    if not found and isinstance(key, str):
        wanted, _, name = key.rpartition("/")
        tables = [(path, table) for path, table in list_tables(config) if table["name"] == name]
        match = _native.match_wrapped_names([wanted], [path for path, _ in tables]).get(wanted)
        found = [table for path, table in tables if path == match]
    if found:
        return found
    nearest = difflib.get_close_matches(str(key), [table["name"] for _, table in list_tables(config)], n=1, cutoff=0)
    raise InvalidInputError(f"{argument}: the model has no table {key!r}; the nearest name is {nearest[0]!r}")
