"""Puts sharded collections in the place of a model's own."""

from collections.abc import Sequence

import torch
from torchrec.modules.regroup import KTRegroupAsDict

from shardwright._errors import InvalidInputError
from shardwright._torch.attachments import carry_over, with_methods_of
from shardwright._torch.collections import Collection
from shardwright._torch.kinds import SEQUENCE
from shardwright._torch.modules import ShardedCollection, ShardedEmbeddingBagCollection, ShardedEmbeddingCollection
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
        for path in collection.paths:
            if not path:
                return replacement
            parent_path, _, name = path.rpartition(".")
            parent = model.get_submodule(parent_path)
            parent._modules[name] = replacement
            if name == "_orig_mod":  # torch.compile's wrapper has bound its forward to the old module.
                vars(parent).update(
                    (key, replacement) for key, held in list(vars(parent).items()) if held is collection.module
                )
                parent._initialize()
    for module in model.modules():
        if isinstance(module, KTRegroupAsDict):
            module._is_inited = False  # It caches the order of columns, which TorchRec's quantized modules change.
    if (dense := next((parameter for parameter in model.parameters() if not parameter.is_meta), None)) is not None:
        for replacement in replacements:
            replacement._device = dense.device
    load_together(model)
    return model


def _replacement(collection: Collection, shared: SharedEngine) -> ShardedCollection:
    old, base, path = collection.module, collection.base, collection.paths[0]
    sharded = ShardedEmbeddingCollection if collection.config["kind"] == SEQUENCE else ShardedEmbeddingBagCollection
    kind = with_methods_of(old, sharded if base is None else base.type, sharded)
    new: ShardedCollection = kind(shared, path, collection.torchrec_module)
    new.training = old.training
    carry_over(old, new, frozenset(vars(new)) if base is None else base.own_names, sharded, f"collection {path!r}")
    return new
