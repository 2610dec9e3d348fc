"""One collection's part of a sharded model."""

import json

from shardwright import _native
from shardwright._config import Config, to_json
from shardwright._data_types import state_stored_types
from shardwright._errors import InvalidInputError
from shardwright._torch.weights import LazyState, Weights, prefix_of


class ModulePart:
    def __init__(self, config: Config, output_type: str, runtime: _native.Runtime | None) -> None:
        """`config` has the one module. There is no `runtime` in a process group."""
        self._alone: Config = json.loads(to_json(config))  # Several times as fast as deepcopy.
        state_stored_types(self._alone)
        self.config: Config = self._alone["modules"][0]
        for table in self.config["tables"]:
            table.pop("constraints", None)  # They were for this plan, and must not bind the next.
        self._path: str = self.config["path"]
        self.prefix = prefix_of(self._path)
        self.output_type = output_type
        self._runtime = runtime

    def select_from(self, engine: _native.Engine) -> _native.Engine:
        return engine.select(self._path, self.output_type)

    def plan_in(self, live: _native.LiveModel) -> Config:
        """The plan that is serving, for this module alone."""
        plan: Config = json.loads(live.plan())
        return plan | {"plan": {self._path: plan["plan"][self._path]}}

    def load_anew(self, state: LazyState, live: _native.LiveModel) -> _native.Engine:
        """An engine for this module alone, with other weights. `state` names them from the root of the model."""
        if self._runtime is None:
            raise InvalidInputError(
                f"the tables of {self._path!r} are spread over processes, and got their weights when they were "
                "sharded; leave them out of the state_dict"
            )
        weights = Weights(state.without_kernels([self._path]).as_rows(), "the state_dict")
        engine = _native.Engine.from_weights(to_json(self._alone), to_json(self.plan_in(live)), weights, self._runtime)
        return self.select_from(engine)
