"""The modules that take the place of TorchRec's collections."""

import copy
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torchrec import DataType, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import EmbeddingBagCollectionInterface, EmbeddingCollectionInterface
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from shardwright import _native
from shardwright._config import Config
from shardwright._errors import InvalidInputError
from shardwright._torch.batches import native_batch
from shardwright._torch.gpus import forward_on_gpu
from shardwright._torch.module_part import ModulePart
from shardwright._torch.weights import DTYPES, LazyState, ResidentRows

POOLED = "EmbeddingBagCollection"
POSITION_WEIGHTED = "FeatureProcessedEmbeddingBagCollection"
SEQUENCE = "EmbeddingCollection"

_COUNT_LOCK = threading.Lock()


def weight_name(prefix: str, kind: str, table: str) -> str:
    """In a quantized module's state_dict."""
    return f"{prefix}{'embeddings' if kind == SEQUENCE else 'embedding_bags'}.{table}.weight"


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.device == device else tensor.to(device)


def _as_keyed_jagged_tensor(features: Any) -> KeyedJaggedTensor:
    if torch.jit.is_tracing() or isinstance(features, torch.fx.Proxy):
        # A trace would record this one batch's embeddings as constants.
        raise InvalidInputError("a sharded collection cannot be traced; trace the dense layers alone")
    if not isinstance(features, KeyedJaggedTensor):
        features = maybe_td_to_kjt(features, None)
    if not isinstance(features, KeyedJaggedTensor):
        raise InvalidInputError(f"the features are a {type(features).__name__}, but must be a KeyedJaggedTensor")
    return features


class ShardedCollection(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Quantized, sharded tables. `forward` releases the GIL, and may be called from many threads at once.

    It has no parameters. Its state_dict is a copy of the tables, as TorchRec's unsharded
    quantized module has them; `load_state_dict` takes that, the split form, or float tables.
    """

    def __init__(self, part: ModulePart, engine: _native.Engine, table_configs: list[Any]) -> None:
        super().__init__()
        self.skipped_ids = 0  # In all calls so far, under bad_ids="skip".
        self._part = part
        self._engine = part.select_from(engine)
        gpu = engine.gpu()
        # A PyTorch without CUDA gets the outputs of a GPU on the host.
        self._gpu = torch.device("cuda", gpu) if gpu is not None and torch.cuda.is_available() else None
        self._device = self._gpu or torch.device("cpu")
        self._names = [name for name, _ in self._engine.outputs()]
        tables = self.module_config["tables"]
        self._features: list[str] = [feature for table in tables for feature in table["feature_names"]]
        self._reads_weights = any(table.get("is_weighted") for table in tables)
        self._table_configs = [copy.copy(config) for config in table_configs]
        for config, table in zip(self._table_configs, tables, strict=True):
            config.data_type = DataType(table["data_type"])

    @property
    def module_config(self) -> Config:
        """This module's entry in a model config."""
        return self._part.config

    @property
    def device(self) -> torch.device:
        """Where outputs go, unless the batch is on a GPU. `to()` changes it, but does not move the tables."""
        return self._device

    @property
    def live(self) -> _native.LiveModel:
        """The weights, which it shares with the collections that were sharded together with it."""
        return self._engine.live()

    def output_dtype(self) -> torch.dtype:
        return DTYPES[self._part.output_type]

    def stop(self) -> None:
        """See `shardwright.stop`."""
        self._engine.stop()

    def check_deferred(self) -> int:
        """See `shardwright.check_deferred`."""
        return self._engine.check_deferred()

    def extra_repr(self) -> str:
        table_plans = self._part.plan_in(self.live)["plan"][self.module_config["path"]]
        return "\n".join(
            f"{table['name']}: {table['num_embeddings']} x {table['embedding_dim']} {table['data_type']}, "
            f"{sharding['sharding_type']} on ranks {sharding['ranks']}"
            for table in self.module_config["tables"]
            for sharding in [table_plans[table["name"]]]
        )

    def _look_up(self, features: Any) -> tuple[KeyedJaggedTensor, list[torch.Tensor], list[torch.Tensor]]:
        """The features, the output matrices, and each sequence's lengths."""
        if torch.compiler.is_compiling():
            outside_graph: Callable[..., Any] = torch.compiler.disable(self._run)
            return outside_graph(features)  # type: ignore[no-any-return]
        return self._run(features)

    def _run(self, features: Any) -> tuple[KeyedJaggedTensor, list[torch.Tensor], list[torch.Tensor]]:
        try:
            features = _as_keyed_jagged_tensor(features)
            on_gpu = self._gpu is not None
            batch = native_batch(features, with_weights=self._reads_weights, needed_keys=self._features, on_gpu=on_gpu)
        except Exception:
            self._engine.sit_out()  # The other ranks of a group are waiting for this one's shards.
            raise
        ids = features.values()
        if self._gpu is None:
            capsules, length_capsules, skipped = self._engine.forward(batch)
            matrices, lengths = list(map(torch.from_dlpack, capsules)), list(map(torch.from_dlpack, length_capsules))
        else:
            matrices, lengths, skipped = forward_on_gpu(self._engine, batch, ids.device if ids.is_cuda else self._gpu)
        if skipped:
            with _COUNT_LOCK:
                self.skipped_ids += skipped
        device = ids.device if ids.is_cuda else self._device
        return features, [_on(device, matrix) for matrix in matrices], [_on(device, vector) for vector in lengths]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._device = fn(torch.empty(0, device=self._device)).device
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weights = self.live.weights()
        for name, dtype, shape in weights.specs():
            if name.startswith(self._part.prefix):
                rows = ResidentRows(weights, name, DTYPES[dtype], shape)
                key = prefix + name.removeprefix(self._part.prefix)
                destination[key] = rows if isinstance(destination, LazyState) else rows.read(0, shape[0])

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        state = LazyState((self._part.prefix + key, value) for key, value in given.items())
        if state:
            self._engine = self._part.load_anew(state, self.live)
        else:
            kind, tables = self.module_config["kind"], self.module_config["tables"]
            missing_keys.extend(weight_name(prefix, kind, table["name"]) for table in tables)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the tables, and so sees their updates and reloads."""
        twin = memo[id(self)] = object.__new__(type(self))
        memo.update({id(self._engine): self._engine, id(self._part): self._part})
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded collection cannot be pickled; save its state_dict(), or use shardwright.export")


class ShardedEmbeddingBagCollection(ShardedCollection, EmbeddingBagCollectionInterface):  # type: ignore[misc]
    """In place of an EmbeddingBagCollection, with or without position weights."""

    def __init__(self, part: ModulePart, engine: _native.Engine, replaced: Any) -> None:
        super().__init__(part, engine, replaced.embedding_bag_configs())
        self._is_weighted: bool = replaced.is_weighted()
        self._dims = [dim for _, dim in self._engine.outputs()]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Columns are in table order, then feature order, as in the float module."""
        _, (values,), _ = self._look_up(features)
        return KeyedTensor(self._names, self._dims, values)

    def embedding_bag_configs(self) -> list[Any]:
        return self._table_configs

    def is_weighted(self) -> bool:
        return self._is_weighted


class ShardedEmbeddingCollection(ShardedCollection, EmbeddingCollectionInterface):  # type: ignore[misc]
    """In place of an EmbeddingCollection."""

    def __init__(self, part: ModulePart, engine: _native.Engine, replaced: Any) -> None:
        super().__init__(part, engine, replaced.embedding_configs())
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

    def embedding_configs(self) -> list[Any]:
        return self._table_configs

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_dim(self) -> int:
        return self._embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self._names)
        return [[next(names) for _ in table["feature_names"]] for table in self.module_config["tables"]]
