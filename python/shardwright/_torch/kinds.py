"""The TorchRec classes that are sharded, and what each is in a config."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchrec
from torchrec.modules import fused_embedding_modules as fused
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.quant import embedding_modules as quant

POOLED = "EmbeddingBagCollection"
POSITION_WEIGHTED = "FeatureProcessedEmbeddingBagCollection"
SEQUENCE = "EmbeddingCollection"


@dataclass(frozen=True)
class Base:
    type: Any
    kind: str
    empty_arguments: Callable[[], tuple[object, ...]]  # Of one that has no tables.

    @property
    def is_quantized(self) -> bool:
        return bool(self.type.__module__ == quant.__name__)

    @property
    def is_fused(self) -> bool:
        return bool(self.type.__module__ == fused.__name__)

    @functools.cached_property
    def own_names(self) -> frozenset[str]:
        """The attributes and children that TorchRec gives such a module. Any others are the user's."""
        empty = self.type(*self.empty_arguments())
        return frozenset({*vars(empty), *empty._modules, "tbes", "_features_order_tensor"})


_CPU, _META = torch.device("cpu"), torch.device("meta")
# Subclasses come before their bases.
_BASES = [
    Base(
        quant.FeatureProcessedEmbeddingBagCollection,
        POSITION_WEIGHTED,
        lambda: ([], True, _CPU, torch.float, None, False, False, 16, torch.nn.Module()),
    ),
    Base(
        FeatureProcessedEmbeddingBagCollection,
        POSITION_WEIGHTED,
        lambda: (torchrec.EmbeddingBagCollection([], is_weighted=True), {}),
    ),
    Base(quant.EmbeddingBagCollection, POOLED, lambda: ([], False, _CPU)),
    Base(torchrec.EmbeddingBagCollection, POOLED, lambda: ([],)),
    Base(fused.FusedEmbeddingBagCollection, POOLED, lambda: ([], torch.optim.SGD, {"lr": 1})),
    Base(quant.EmbeddingCollection, SEQUENCE, lambda: ([], _CPU)),
    Base(torchrec.EmbeddingCollection, SEQUENCE, lambda: ([],)),
    Base(fused.FusedEmbeddingCollection, SEQUENCE, lambda: ([], torch.optim.SGD, {"lr": 1}, _META)),
]


def base_of(module: object) -> Base | None:
    return next((base for base in _BASES if isinstance(module, base.type)), None)


def holder_name(kind: str) -> str:
    """The attribute that has a collection's tables."""
    return "embeddings" if kind == SEQUENCE else "embedding_bags"


def unwrapped(module: Any) -> Any:
    """What torch.compile or activation checkpointing has wrapped."""
    while (inner := module._modules.get("_orig_mod", module._modules.get("_checkpoint_wrapped_module"))) is not None:
        module = inner
    return module
