"""What the collections of one call of `shard_quant_model` share."""

import copy
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch

from shardwright import _native
from shardwright._calls import Result, interruptibly
from shardwright._config import Config, list_tables, to_json
from shardwright._data_types import state_stored_types
from shardwright._errors import InvalidInputError
from shardwright._torch.ties import Ties
from shardwright._torch.weights import Weights

# Held from a change of tables to that of the layers tied to them. A fork waits for it.
_TIES_LOCK = threading.Lock()
os.register_at_fork(before=_TIES_LOCK.acquire, after_in_parent=_TIES_LOCK.release, after_in_child=_TIES_LOCK.release)


class SharedEngine:
    def __init__(
        self,
        config: Config,
        engine: _native.Engine,
        output_types: Mapping[str, str],
        ties: Ties,
        runtime: _native.Runtime | None,
    ) -> None:
        """`output_types` is by module path. There is no `runtime` in a process group."""
        self.config: Config = json.loads(to_json(config))  # Several times as fast as deepcopy.
        state_stored_types(self.config)
        for _, table in list_tables(self.config):
            table.pop("constraints", None)  # They were for this plan, and must not bind the next.
        self.modules: dict[str, Config] = {module["path"]: module for module in self.config["modules"]}
        self.output_types = output_types
        self.ties = ties
        self._runtime = runtime
        self._serve_from(engine)

    def _serve_from(self, engine: _native.Engine) -> None:
        self.engines = {path: engine.select(path, dtype) for path, dtype in self.output_types.items()}
        self._copies = weakref.WeakSet([self])  # Deep copies of the model have the same tables.

    @property
    def live(self) -> _native.LiveModel:
        return next(iter(self.engines.values())).live()

    @property
    def is_spread(self) -> bool:
        return self._runtime is None

    def load_anew(self, weights: Weights) -> None:
        """Other weights under the same plan. Copies of the model keep the old ones."""
        assert self._runtime is not None
        config, plan = to_json(self.config), self.live.plan()
        engine = interruptibly(_native.Engine.from_weights, config, plan, weights, self._runtime)
        self._copies.discard(self)
        self._serve_from(engine)

    def refuse_ties_across_processes(self, tables: Iterable[str]) -> None:
        for table in tables if self.is_spread else ():
            if dense := self.ties.dense.get(table):
                raise InvalidInputError(
                    f"table {table!r} is tied to {dense[0].name!r}, which would keep its old values on the other "
                    "ranks; shard the model again with the new weights"
                )

    def change(self, in_engine: Callable[[], Result], in_layers: Callable[[Ties], None]) -> Result:
        """Changes the tables, and then the tied layers of each copy of the model. Ctrl-C does not come between."""

        def both() -> Result:
            with _TIES_LOCK:
                result = in_engine()
                for each in list(self._copies):
                    in_layers(each.ties)
                return result

        if not self.ties.dense or self.is_spread:
            return interruptibly(in_engine)
        if torch.cuda.is_initialized():  # The tied layers are written from another thread, with a stream of its own.
            torch.cuda.current_stream().synchronize()
        return interruptibly(both)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        twin.ties = copy.deepcopy(self.ties, memo)
        self._copies.add(twin)
        return twin
