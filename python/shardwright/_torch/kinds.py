"""The classes that are sharded, and what each is in a config."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardwright._torch import torchrec_api as api

POOLED = "EmbeddingBagCollection"
POSITION_WEIGHTED = "FeatureProcessedEmbeddingBagCollection"
SEQUENCE = "EmbeddingCollection"
PLAIN_BAG = "EmbeddingBag"
PLAIN_SEQUENCE = "Embedding"
PLAIN_KINDS = (PLAIN_BAG, PLAIN_SEQUENCE)


@dataclass(frozen=True)
class Base:
    type: Any
    kind: str
    make_empty: Callable[[], Any]  # One that has no tables, or a tiny one.
    is_quantized: bool = False
    is_fused: bool = False
    maps_ids: bool = False  # Its forward calls a child `_managed_collision_collection` first.

    @functools.cached_property
    def own_names(self) -> frozenset[str]:
        """The attributes, tensors and children that the class gives such a module. Any others are the user's."""
        empty = self.make_empty()
        return frozenset({*vars(empty), *empty._parameters, *empty._modules, "tbes", "_features_order_tensor"})


_CPU, _META = torch.device("cpu"), torch.device("meta")


def _quantized_bags() -> Any:
    return api.QuantBagCollection([], False, _CPU)


def _quantized_sequences() -> Any:
    return api.QuantSequenceCollection([], _CPU)


# Subclasses come before their bases.
_BASES = [
    Base(
        api.QuantProcessedBagCollection,
        POSITION_WEIGHTED,
        lambda: api.QuantProcessedBagCollection([], True, _CPU, torch.float, None, False, False, 16, torch.nn.Module()),
        is_quantized=True,
    ),
    Base(
        api.ProcessedBagCollection,
        POSITION_WEIGHTED,
        lambda: api.ProcessedBagCollection(api.BagCollection([], is_weighted=True), {}),
    ),
    Base(api.QuantManagedBagCollection, POOLED, _quantized_bags, is_quantized=True, maps_ids=True),
    Base(api.QuantBagCollection, POOLED, _quantized_bags, is_quantized=True),
    Base(api.BagCollection, POOLED, lambda: api.BagCollection([])),
    Base(api.FusedBagCollection, POOLED, lambda: api.FusedBagCollection([], torch.optim.SGD, {"lr": 1}), is_fused=True),
    Base(api.QuantManagedSequenceCollection, SEQUENCE, _quantized_sequences, is_quantized=True, maps_ids=True),
    Base(api.QuantSequenceCollection, SEQUENCE, _quantized_sequences, is_quantized=True),
    Base(api.SequenceCollection, SEQUENCE, lambda: api.SequenceCollection([])),
    Base(
        api.FusedSequenceCollection,
        SEQUENCE,
        lambda: api.FusedSequenceCollection([], torch.optim.SGD, {"lr": 1}, _META),
        is_fused=True,
    ),
]
_PLAIN_BASES = [
    Base(torch.nn.EmbeddingBag, PLAIN_BAG, lambda: torch.nn.EmbeddingBag(1, 1, _weight=torch.empty(1, 1))),
    Base(torch.nn.Embedding, PLAIN_SEQUENCE, lambda: torch.nn.Embedding(1, 1, _weight=torch.empty(1, 1))),
]


def base_of(module: object) -> Base | None:
    """Of one of TorchRec's collections."""
    return next((base for base in _BASES if isinstance(module, base.type)), None)


def plain_base_of(module: object) -> Base | None:
    return next((base for base in _PLAIN_BASES if isinstance(module, base.type)), None)


def holder_name(kind: str) -> str:
    """The attribute that has a collection's tables."""
    return "embeddings" if kind == SEQUENCE else "embedding_bags"


def unwrapped(module: Any) -> Any:
    """What torch.compile or activation checkpointing has wrapped."""
    while (inner := module._modules.get("_orig_mod", module._modules.get("_checkpoint_wrapped_module"))) is not None:
        module = inner
    return module
