"""Where new values for a model's layers come from: a checkpoint, or another model."""

import json
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from shardwright import _native
from shardwright._errors import InvalidInputError
from shardwright._torch.structures import METADATA_KEY, rebuild
from shardwright._torch.weights import DenseState, Weights

_DAMAGE = (AttributeError, LookupError, TypeError, ValueError)


def dense_state(model: torch.nn.Module) -> Any:
    """The model's own tensors, not copies, without its sharded tables."""
    state: Any = DenseState()
    state._metadata = OrderedDict()  # The versions of the layers, which say how they read a state_dict.
    model.state_dict(destination=state, keep_vars=True)
    return state


@dataclass(frozen=True)
class StoredLayers:
    origin: str
    names: list[str]
    read: Callable[[str], Any]  # An entry of a state_dict.

    @classmethod
    def of_model(cls, model: torch.nn.Module) -> Self:
        state = dense_state(model)
        names = [name for name, value in state.items() if not getattr(value, "is_meta", False)]
        return cls(f"the new {type(model).__name__}", names, state.__getitem__)

    @classmethod
    def of_file(cls, weights: Weights) -> Self:
        def checked(step: Callable[[], Any]) -> Any:
            try:
                return step()
            except InvalidInputError:
                raise
            except _DAMAGE as error:
                message = f"{weights.origin} has damaged metadata under {METADATA_KEY!r}: {error!r}"
                raise InvalidInputError(message) from error

        structures = {name: {"tensor": name} for name in weights.tensors}
        checked(lambda: structures.update(json.loads(weights.metadata.get(METADATA_KEY, "{}"))))
        return cls(
            weights.origin, list(structures), lambda name: checked(lambda: rebuild(structures[name], weights.tensors))
        )

    def find(self, wanted: Sequence[str]) -> dict[str, str]:
        """Its own name for each of those that it has, which may differ by wrappers."""
        renamed, names = _native.match_wrapped_names(wanted, self.names), set(self.names)
        return {name: renamed.get(name, name) for name in wanted if renamed.get(name, name) in names}
