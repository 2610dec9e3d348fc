"""Puts sharded collections in the place of a model's own."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwright._errors import InvalidInputError
from shardwright._torch import modules, plain_modules
from shardwright._torch import torchrec_api as api
from shardwright._torch.attachments import carry_over, with_methods_of
from shardwright._torch.collections import Collection
from shardwright._torch.id_maps import MAPS
from shardwright._torch.kinds import PLAIN_BAG, SEQUENCE
from shardwright._torch.pinned_calls import pin_during_calls
from shardwright._torch.sharded_module import ShardedCollection, ShardedState
from shardwright._torch.shared_engine import SharedEngine
from shardwright._torch.state_loading import load_together


def refuse_table_hooks(collections: Sequence[Collection]) -> None:
    for collection in collections:
        for label in collection.hooked_tables():
            raise InvalidInputError(
                f"{label} has forward hooks, which would not run: a sharded collection looks all its tables up at "
                "once; register them on the collection"
            )


def replace_collections(
    model: torch.nn.Module, collections: Sequence[Collection], shared: SharedEngine
) -> torch.nn.Module:
    """Returns the model or, if that is itself a collection, its replacement."""
    replacements = [_replacement(collection, shared) for collection in collections]
    for collection, replacement in zip(collections, replacements, strict=True):
        if collection.states_id_maps:
            collection.wrapper._modules[MAPS] = modules.ShardedIdMaps(shared, collection.paths[0])
        for path in collection.paths:
            if not path:
                return _as_whole_model(replacement, replacements, shared)
            parent_path, _, name = path.rpartition(".")
            parent = model.get_submodule(parent_path)
            parent._modules[name] = replacement
            if name == "_orig_mod":  # torch.compile's wrapper has bound its forward to the old module.
                vars(parent).update(
                    (key, replacement) for key, held in list(vars(parent).items()) if held is collection.module
                )
                parent._initialize()
    for module in model.modules():
        if isinstance(module, api.KTRegroupAsDict):
            module._is_inited = False  # It caches the order of columns, which TorchRec's quantized modules change.
    if (dense := next((parameter for parameter in model.parameters() if not parameter.is_meta), None)) is not None:
        for replacement in replacements:
            replacement._device = dense.device
    load_together(model)
    return _as_whole_model(model, replacements, shared)


def _as_whole_model(
    model: torch.nn.Module, collections: Sequence[ShardedCollection], shared: SharedEngine
) -> torch.nn.Module:
    shared.model = model
    # A plain table is often called several times.
    if (
        len(collections) > 1
        or isinstance(collections[0], plain_modules.PlainTable)
        or any(map(_may_have_state, model.modules()))
    ):  # Otherwise a call is one request.
        pin_during_calls(model, shared)
    return model


def _may_have_state(module: torch.nn.Module) -> bool:
    """Apart from tables."""
    savers = (torch.nn.Module._save_to_state_dict, ShardedState._save_to_state_dict)
    kind = type(module)
    saves_more = kind._save_to_state_dict not in savers or kind.get_extra_state is not torch.nn.Module.get_extra_state
    return bool(saves_more or module._parameters or module._buffers)


def _sharded_class(collection: Collection) -> type[Any]:
    kind = collection.config["kind"]
    if collection.is_plain:
        return plain_modules.ShardedEmbeddingBag if kind == PLAIN_BAG else plain_modules.ShardedEmbedding
    if collection.wrapper is not collection.module:
        return modules.ShardedEmbeddingCollection if kind == SEQUENCE else modules.ShardedEmbeddingBagCollection
    if kind == SEQUENCE:
        return modules.ShardedManagedCollisionEmbeddingCollection
    return modules.ShardedManagedCollisionEmbeddingBagCollection


def _replacement(collection: Collection, shared: SharedEngine) -> ShardedCollection:
    old, base, path = collection.module, collection.base, collection.paths[0]
    sharded = _sharded_class(collection)
    kind = with_methods_of(type(old), sharded if base is None else base.type, sharded)
    new: ShardedCollection = kind(shared, path, collection.torchrec_module)
    new.training = old.training
    carry_over(old, new, frozenset(vars(new)) if base is None else base.own_names, sharded, f"collection {path!r}")
    return new
