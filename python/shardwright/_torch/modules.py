"""The modules that take the place of TorchRec's collections."""

import copy
from typing import Any

import torch

from shardwright import _native
from shardwright._calls import entry_point
from shardwright._errors import InvalidInputError
from shardwright._torch import lookup_operator
from shardwright._torch import torchrec_api as api
from shardwright._torch.batches import native_batch
from shardwright._torch.id_maps import MAPS, TABLES, RawIds
from shardwright._torch.kinds import SEQUENCE
from shardwright._torch.sharded_module import CPU, ShardedCollection, ShardedState, is_traced, refuse_other_tracers
from shardwright._torch.shared_engine import SharedEngine
from shardwright._torch.torchrec_api import JaggedTensor, KeyedJaggedTensor, KeyedTensor


class _KeyedCollection(ShardedCollection):
    """One that takes a KeyedJaggedTensor."""

    def __init__(self, shared: SharedEngine, path: str, table_configs: list[Any]) -> None:
        super().__init__(shared, path)
        self._names = [name for name, _ in self._engine.outputs()]
        self._dims = [dim for _, dim in self._engine.outputs()]
        tables = self.module_config["tables"]
        self._features: list[str] = [feature for table in tables for feature in table["feature_names"]]
        self._reads_weights = any(table.get("is_weighted") for table in tables)
        self._maps_ids = "id_map" in tables[0]
        self._table_configs = [copy.copy(config) for config in table_configs]

    def _current_configs(self) -> list[Any]:
        for config, table in zip(self._table_configs, self.module_config["tables"], strict=True):
            config.data_type, config.num_embeddings = api.DataType(table["data_type"]), table["num_embeddings"]
        return self._table_configs

    def _look_up(self, features: Any) -> tuple[KeyedJaggedTensor, list[torch.Tensor], list[torch.Tensor]]:
        """The features, the output matrices, and each sequence's lengths."""
        if self._maps_ids:
            if not isinstance(features, RawIds):
                raise InvalidInputError(f"collection {self._path!r} now maps raw ids itself; call the module around it")
            features = features.features
        if not isinstance(features, KeyedJaggedTensor | torch.fx.Proxy):
            features = api.maybe_td_to_kjt(features, None)
        if is_traced() and isinstance(features, KeyedJaggedTensor):
            return features, *lookup_operator.record(self._handle, features, len(self._names))
        return features, *self._run(features)

    def _native_batch(self, *arguments: Any) -> tuple[_native.Batch, torch.Tensor]:
        (features,) = arguments
        refuse_other_tracers(getattr(features, "_values", None))
        if not isinstance(features, KeyedJaggedTensor):
            raise InvalidInputError(f"the features are a {type(features).__name__}, but must be a KeyedJaggedTensor")
        on_gpu = self._gpu is not None
        batch = native_batch(features, with_weights=self._reads_weights, needed_keys=self._features, on_gpu=on_gpu)
        return batch, features.values()

    def _fake_outputs(self, ids: torch.Tensor, samples: int, bags: dict[str, int]) -> list[torch.Tensor]:
        """What `_run` would return, as the operator lists it. `bags` is by key."""
        for feature in self._features:
            if feature not in bags:
                raise InvalidInputError(f"the batch has no key {feature!r}, which collection {self._path!r} reads")
        dtype, device = self.output_dtype(), self._output_device(ids)
        if self.module_config["kind"] != SEQUENCE:
            return [ids.new_empty(samples, sum(self._dims), dtype=dtype, device=device)]
        new_size = torch.library.get_ctx().new_dynamic_size
        values = [ids.new_empty(new_size(), dim, dtype=dtype, device=device) for dim in self._dims]
        return values + [ids.new_empty(bags[feature], dtype=torch.int64, device=device) for feature in self._features]


class ShardedEmbeddingBagCollection(_KeyedCollection, api.BagCollectionInterface):  # type: ignore[misc]
    """In place of an EmbeddingBagCollection, with or without position weights."""

    _has_quick_path = False  # For pickles that lack it.

    def __init__(self, shared: SharedEngine, path: str, replaced: Any) -> None:
        super().__init__(shared, path, replaced.embedding_bag_configs())
        self._is_weighted: bool = replaced.is_weighted()
        self._has_quick_path = not (self._maps_ids or self._reads_weights) and self._engine.gpu() is None

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Columns are in table order, then feature order, as in the float module."""
        if type(features) is KeyedJaggedTensor and self._has_quick_path and not is_traced():
            values = self._pool_plain_batch(features)
            if values is not None:
                # KeyedTensor's metaclass would first search the arguments for proxies.
                return type.__call__(KeyedTensor, self._names, self._dims, values)
        _, (values,), _ = self._look_up(features)
        return KeyedTensor(self._names, self._dims, values)

    @entry_point
    def _pool_plain_batch(self, features: KeyedJaggedTensor) -> torch.Tensor | None:
        """What `_run` does, in one native call. None unless the batch is on the CPU, with a length for each sample."""
        if features._inverse_indices is not None or features.variable_stride_per_key() or torch._C._is_tracing():
            return None
        answer = self._shared.lookups[self._path].pooled(features._keys, features._values, features._lengths)
        if answer is None:
            return None
        values: torch.Tensor = answer[0]
        if answer[1]:
            self._count_skipped(answer[1])
        return values if self._device is CPU else values.to(self._device)

    @property
    def embedding_bags(self) -> dict[str, Any]:
        return self._table_handles()

    def embedding_bag_configs(self) -> list[Any]:
        return self._current_configs()

    def is_weighted(self) -> bool:
        return self._is_weighted


class ShardedEmbeddingCollection(_KeyedCollection, api.SequenceCollectionInterface):  # type: ignore[misc]
    """In place of an EmbeddingCollection."""

    def __init__(self, shared: SharedEngine, path: str, replaced: Any) -> None:
        super().__init__(shared, path, replaced.embedding_configs())
        self._need_indices: bool = replaced.need_indices()
        self._embedding_dim: int = replaced.embedding_dim()

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        features, values, lengths = self._look_up(features)
        given = features.lengths_or_none()
        length_dtype = (features.offsets() if given is None else given).dtype
        return {
            name: JaggedTensor(
                values[index],
                lengths=lengths[index].to(length_dtype),
                weights=features[feature].values() if self._need_indices else None,
            )
            for index, (name, feature) in enumerate(zip(self._names, self._features, strict=True))
        }

    @property
    def embeddings(self) -> dict[str, Any]:
        return self._table_handles()

    def embedding_configs(self) -> list[Any]:
        return self._current_configs()

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_dim(self) -> int:
        return self._embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self._names)
        return [[next(names) for _ in table["feature_names"]] for table in self.module_config["tables"]]


class MapsIdsFirst:
    """For TorchRec's quantized managed-collision classes. They return the mapped ids, so their maps stay in Python."""

    def forward(self: Any, features: KeyedJaggedTensor) -> tuple[Any, KeyedJaggedTensor]:
        features = getattr(self, MAPS)(features)
        return super().forward(features), features  # type: ignore[misc]


class ShardedManagedCollisionEmbeddingBagCollection(MapsIdsFirst, ShardedEmbeddingBagCollection):
    pass


class ShardedManagedCollisionEmbeddingCollection(MapsIdsFirst, ShardedEmbeddingCollection):  # type: ignore[misc]
    pass


class ShardedIdMaps(ShardedState):
    """In place of a ManagedCollisionCollection. The maps lie with the shards of the collection at `path`."""

    def __init__(self, shared: SharedEngine, path: str) -> None:
        super().__init__(shared, path, f"{path.removesuffix(TABLES)}{MAPS}.")

    def forward(self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True) -> RawIds:
        return RawIds(features)

    def evict(self) -> dict[str, None]:
        return {}

    def _is_ignored(self, name: str) -> bool:
        """What only training needs, such as counts and ages."""
        tables = self._shared.modules[self._path]["tables"]
        return name.startswith(tuple(f"_managed_collision_modules.{table['name']}." for table in tables))
