"""What the collections of one call of `shard_quant_model` share."""

import copy
import json
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch

from shardwright import _native
from shardwright._calls import Result, entry_point, interruptibly
from shardwright._config import Config, list_tables, to_json
from shardwright._data_types import state_stored_types
from shardwright._errors import InvalidInputError, WrongTypeError
from shardwright._torch.ties import Ties
from shardwright._torch.versions import Versions
from shardwright._torch.weights import Weights, as_rows, resident_rows


class SharedEngine:
    def __init__(
        self,
        config: Config,
        engine: _native.Engine,
        output_types: Mapping[str, str],
        ties: Ties,
        options: str | None,
    ) -> None:
        """`output_types` is by module path. `options` are those of the runtime, or None in a process group."""
        self.config: Config = json.loads(to_json(config))  # Several times as fast as deepcopy.
        state_stored_types(self.config)
        for _, table in list_tables(self.config):
            table.pop("constraints", None)  # They were for this plan, and must not bind the next.
        self.modules: dict[str, Config] = {module["path"]: module for module in self.config["modules"]}
        self.output_types = output_types
        self.ties = ties
        self._options = options
        self._model: weakref.ref[torch.nn.Module] | None = None
        self._serve_from(engine)

    def _serve_from(self, engine: _native.Engine) -> None:
        self.engines = {path: engine.select(path, dtype) for path, dtype in self.output_types.items()}
        self.lookups = {path: _native.KeyedLookup(each.live(), torch.Tensor) for path, each in self.engines.items()}
        self.versions = Versions(self.live, self.is_spread)
        self.copies = weakref.WeakSet([self])  # Deep copies of the model have the same tables.

    @property
    def live(self) -> _native.LiveModel:
        return next(iter(self.engines.values())).live()

    @property
    def is_spread(self) -> bool:
        return self._options is None

    @property
    def model(self) -> torch.nn.Module | None:
        """The module that was sharded, while it lives."""
        return None if self._model is None else self._model()

    @model.setter
    def model(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)

    def load_anew(self, weights: Weights) -> None:
        """Other weights under the same plan. Copies of the model keep the old ones."""
        assert self._options is not None
        engine = _load(self.config, self.live.plan(), weights, self._options)
        self.copies.discard(self)
        self.config = json.loads(to_json(self.config))  # A reload may resize the tables of these, or of the copies.
        self.modules = {module["path"]: module for module in self.config["modules"]}
        self._serve_from(engine)

    def reloaded(self, result: Result) -> Result:
        """Brings the config up to date, and passes `result` on."""
        for (_, table), rows in zip(list_tables(self.config), self.live.num_embeddings(), strict=True):
            table["num_embeddings"] = rows
        return result

    def refuse_ties_across_processes(self, tables: Iterable[str]) -> None:
        for table in tables if self.is_spread else ():
            if dense := self.ties.dense.get(table):
                raise InvalidInputError(
                    f"table {table!r} is tied to {dense[0].name!r}, which would keep its old values on the other "
                    "ranks; shard the model again with the new weights"
                )

    def change(self, in_engine: Callable[[], Result], in_layers: Callable[["SharedEngine"], None] | None) -> Result:
        """Changes the tables, and the layers of each copy of the model."""
        if in_layers is None:
            return self.versions.change(in_engine, None)

        def in_each_copy() -> None:
            _wait_for_gpu()  # Requests that have returned may still be reading the layers, on other streams.
            for each in list(self.copies):
                in_layers(each)
            _wait_for_gpu()

        # The thread that gets to it first may be running a compiled model.
        return self.versions.change(in_engine, torch.compiler.disable(in_each_copy))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(vars(self), ties=copy.deepcopy(self.ties, memo), _model=None)
        self.copies.add(twin)
        return twin

    @entry_point
    def __reduce__(self) -> tuple[Callable[..., "SharedEngine"], tuple[object, ...]]:
        if self.is_spread:
            raise WrongTypeError("a model that is spread over processes cannot be pickled; shard it in each process")
        if self.live.stats().disk_reader:
            raise WrongTypeError("a model with rows on disk cannot be pickled; shard it from its checkpoint again")
        self.versions.pin(owner := object())
        try:
            stored = resident_rows(self.live).items()
            tables = {name: interruptibly(rows.read, 0, rows.shape[0]) for name, rows in stored}
            plan = self.live.plan()
        finally:
            self.versions.unpin(owner)
        return unpickle, (self.config, plan, tables, self.output_types, self.ties, self._options)


@entry_point
def unpickle(
    config: Config, plan: str, tables: Mapping[str, torch.Tensor], types: Mapping[str, str], ties: Ties, options: str
) -> SharedEngine:
    """Pickles name this function, so it keeps its name and its arguments."""
    engine = _load(config, plan, Weights(as_rows(tables), "the pickle"), options)
    return SharedEngine(config, engine, types, ties, options)


def _load(config: Config, plan: str, weights: Weights, options: str) -> _native.Engine:
    """Weights from a pickle or a state_dict have no file to map."""
    runtime = _native.Runtime(to_json(json.loads(options) | {"mmap": False}), None)
    return interruptibly(_native.Engine.from_weights, to_json(config), plan, weights, runtime)


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
