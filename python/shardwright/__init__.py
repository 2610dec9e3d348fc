"""Plans, quantizes and shards the embedding tables of recommender models.

    sharded, plan = shardwright.shard_quant_model(model, world_size=4)

Planning and profiling need no PyTorch. It is imported, with TorchRec, by the first name that needs it.
"""

import importlib
from typing import TYPE_CHECKING

from shardwright._errors import Error, InvalidInputError, NoPlanError, UnavailableError

if TYPE_CHECKING:
    from shardwright._capacity import Capacity, capacity
    from shardwright._config import Config
    from shardwright._describe import describe
    from shardwright._plan import Plan
    from shardwright._planning import check_plan, plan
    from shardwright._profile import Profile, profile
    from shardwright._shards import Shard, TableSharding
    from shardwright._torch.batches import save_batch
    from shardwright._torch.conversion import convert
    from shardwright._torch.dense_layers import load_dense_layers
    from shardwright._torch.exporting import export
    from shardwright._torch.modules import ShardedEmbeddingBagCollection, ShardedEmbeddingCollection
    from shardwright._torch.packaged_model import PackagedModel, load
    from shardwright._torch.packaging import package
    from shardwright._torch.plain_modules import ShardedEmbedding, ShardedEmbeddingBag
    from shardwright._torch.serving import Change, Stats, TableStats, check_deferred, pin, reload, stats
    from shardwright._torch.sharding import quantize_inference_model, shard_quant_model, stop
    from shardwright._torch.updates import apply_update, save_update, update_rows
    from shardwright._torch.weights import WrittenTable

__all__ = [
    "Capacity",
    "Change",
    "Config",
    "Error",
    "InvalidInputError",
    "NoPlanError",
    "PackagedModel",
    "Plan",
    "Profile",
    "Shard",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "ShardedEmbeddingBagCollection",
    "ShardedEmbeddingCollection",
    "Stats",
    "TableSharding",
    "TableStats",
    "UnavailableError",
    "WrittenTable",
    "apply_update",
    "capacity",
    "check_deferred",
    "check_plan",
    "convert",
    "describe",
    "export",
    "load",
    "load_dense_layers",
    "package",
    "pin",
    "plan",
    "profile",
    "quantize_inference_model",
    "reload",
    "save_batch",
    "save_update",
    "shard_quant_model",
    "stats",
    "stop",
    "update_rows",
]

# Each is imported when it is first used, so that the command starts without any.
_MODULES = {
    "Capacity": "_capacity",
    "Change": "_torch.serving",
    "Config": "_config",
    "PackagedModel": "_torch.packaged_model",
    "Plan": "_plan",
    "Profile": "_profile",
    "Shard": "_shards",
    "ShardedEmbedding": "_torch.plain_modules",
    "ShardedEmbeddingBag": "_torch.plain_modules",
    "ShardedEmbeddingBagCollection": "_torch.modules",
    "ShardedEmbeddingCollection": "_torch.modules",
    "Stats": "_torch.serving",
    "TableSharding": "_shards",
    "TableStats": "_torch.serving",
    "WrittenTable": "_torch.weights",
    "apply_update": "_torch.updates",
    "capacity": "_capacity",
    "check_deferred": "_torch.serving",
    "check_plan": "_planning",
    "convert": "_torch.conversion",
    "describe": "_describe",
    "export": "_torch.exporting",
    "load": "_torch.packaged_model",
    "load_dense_layers": "_torch.dense_layers",
    "package": "_torch.packaging",
    "pin": "_torch.serving",
    "plan": "_planning",
    "profile": "_profile",
    "quantize_inference_model": "_torch.sharding",
    "reload": "_torch.serving",
    "save_batch": "_torch.batches",
    "save_update": "_torch.updates",
    "shard_quant_model": "_torch.sharding",
    "stats": "_torch.serving",
    "stop": "_torch.sharding",
    "update_rows": "_torch.updates",
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            if _MODULES[name] in ("_torch.sharding", "_torch.packaged_model"):
                # A signal handler may change the model, and must not find those functions half imported.
                importlib.import_module(f"{__name__}._torch.updates")
            return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        except ModuleNotFoundError as error:
            message = f"shardwright.{name} needs {error.name}, which is not installed"
            raise ModuleNotFoundError(message, name=error.name) from error

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
