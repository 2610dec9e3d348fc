"""Loads all of a checkpoint but its tables."""

import json
from collections import OrderedDict
from typing import Any

import torch

from shardwright import _native
from shardwright._calls import entry_point
from shardwright._config import Path, as_path, to_json
from shardwright._errors import InvalidInputError, StateDictError
from shardwright._torch.collections import find_collections
from shardwright._torch.safetensors_files import open_safetensors
from shardwright._torch.structures import METADATA_KEY, rebuild
from shardwright._torch.weights import LazyState, prefix_of


@entry_point
def load_dense_layers(model: torch.nn.Module, checkpoint: Path) -> None:
    """Loads every entry of the model's state_dict that is not part of a table, and verifies their checksums.

    Layers that PyTorch has quantized are loaded too. A weight that is tied to a sharded table is left to follow that
    table. If the checkpoint lacks an entry, nothing is loaded.

    Args:
        model: A model, sharded or not. Layers on the meta device get their tensors on the CPU.
        checkpoint: A safetensors file or index, as from `export` or `convert`.
    """
    weights = open_safetensors(as_path(checkpoint, "the checkpoint"))
    own: Any = LazyState()
    own._metadata = OrderedDict()  # The versions of the layers, which say how they read a state_dict.
    model.state_dict(destination=own, keep_vars=True)
    wanted = _dense_names(model, own)
    try:
        structures = {name: {"tensor": name} for name in weights.tensors}
        structures |= json.loads(weights.metadata.get(METADATA_KEY, "{}"))
        stored = _native.match_wrapped_names(wanted, list(structures))
        if missing := [name for name in wanted if stored.get(name, name) not in structures]:
            raise InvalidInputError(
                f"{weights.origin} lacks {len(missing)} of the model's entries, such as {missing[0]!r}"
            )
        state: Any = OrderedDict(
            (name, rebuild(structures[stored.get(name, name)], weights.tensors)) for name in wanted
        )
    except InvalidInputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidInputError(f"{weights.origin} has damaged metadata under {METADATA_KEY!r}: {error!r}") from error
    for name in wanted:
        if isinstance(old := own[name], torch.Tensor) and getattr(state[name], "shape", None) != old.shape:
            raise InvalidInputError(f"{name!r} in {weights.origin} is not a tensor of shape {list(old.shape)}")
    state._metadata = own._metadata
    try:
        model.load_state_dict(state, strict=False, assign=any(getattr(own[name], "is_meta", False) for name in wanted))
    except RuntimeError as error:
        raise StateDictError(str(error)) from error


def _dense_names(model: torch.nn.Module, state: LazyState) -> list[str]:
    of_tables, kernels, tied = set(), [], set()
    for collection in find_collections(model):
        if collection.base is None:
            tied |= {id(tie.tensor) for dense in collection.module._shared.ties.dense.values() for tie in dense}
        for path in collection.paths:
            tables = _native.tensor_names(to_json({"modules": [collection.config | {"path": path}]}))
            of_tables |= {_native.without_wrappers(name) for parts in tables for names in parts for name in names}
            kernels.append(f"{prefix_of(_native.without_wrappers(path))}tbes.")
    bare = {name: _native.without_wrappers(name) for name in state if id(state[name]) not in tied}
    return [name for name in bare if bare[name] not in of_tables and not bare[name].startswith(tuple(kernels))]
