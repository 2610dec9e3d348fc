"""The modules that take the place of TorchRec's collections."""

import copy
import json
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torchrec import DataType, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import EmbeddingBagCollectionInterface, EmbeddingCollectionInterface
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from shardwright import _native
from shardwright._calls import entry_point, interruptibly
from shardwright._config import Config
from shardwright._errors import InvalidInputError, WrongTypeError
from shardwright._torch.batches import native_batch
from shardwright._torch.gpus import forward_on_gpu
from shardwright._torch.shared_engine import SharedEngine
from shardwright._torch.state_loading import take_tables
from shardwright._torch.table_handles import TableHandle
from shardwright._torch.weights import DTYPES, LazyState, prefix_of, resident_rows


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.device == device else tensor.to(device)


def _is_traced(features: Any) -> bool:
    """By torch.jit, torch.fx, make_fx or torch.export."""
    if torch.jit.is_tracing() or isinstance(getattr(features, "_values", None), torch.fx.Proxy):
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        return get_proxy_mode() is not None or torch._guards.active_fake_mode() is not None
    return False


def _as_keyed_jagged_tensor(features: Any) -> KeyedJaggedTensor:
    if isinstance(features, torch.fx.Proxy) or _is_traced(features):
        # A trace would record this one batch's embeddings as constants.
        raise InvalidInputError("a sharded collection cannot be traced; trace the dense layers alone")
    if not isinstance(features, KeyedJaggedTensor):
        features = maybe_td_to_kjt(features, None)
    if not isinstance(features, KeyedJaggedTensor):
        raise InvalidInputError(f"the features are a {type(features).__name__}, but must be a KeyedJaggedTensor")
    return features


class ShardedCollection(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Quantized, sharded tables. `forward` releases the GIL, and may be called from many threads at once.

    Its tables are not parameters. Its state_dict is a copy of the tables, as TorchRec's unsharded
    quantized module has them; `load_state_dict` takes that, the split form, or float tables.
    """

    def __init__(self, shared: SharedEngine, path: str, table_configs: list[Any]) -> None:
        super().__init__()
        self.skipped_ids = 0  # In all calls so far, under bad_ids="skip".
        self._shared = shared
        self._path = path
        gpu = self._engine.gpu()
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
        return self._shared.modules[self._path]

    @property
    def _engine(self) -> _native.Engine:
        return self._shared.engines[self._path]

    @property
    def device(self) -> torch.device:
        """Where outputs go, unless the batch is on a GPU. `to()` changes it, but does not move the tables."""
        return self._device

    @property
    def live(self) -> _native.LiveModel:
        """The weights, which it shares with the collections that were sharded together with it."""
        return self._engine.live()

    def output_dtype(self) -> torch.dtype:
        return DTYPES[self._shared.output_types[self._path]]

    def stop(self) -> None:
        """See `shardwright.stop`."""
        interruptibly(self._engine.stop)

    def check_deferred(self) -> int:
        """See `shardwright.check_deferred`."""
        return self._engine.check_deferred()

    def extra_repr(self) -> str:
        table_plans = json.loads(self.live.plan())["plan"][self._path]
        return "\n".join(
            f"{table['name']}: {table['num_embeddings']} x {table['embedding_dim']} {table['data_type']}, "
            f"{sharding['sharding_type']} on ranks {sharding['ranks']}"
            for table in self.module_config["tables"]
            for sharding in [table_plans[table["name"]]]
        )

    def _table_handles(self) -> dict[str, TableHandle]:
        handles = {}
        for table in self.module_config["tables"]:
            name = f"{self._path}/{table['name']}"
            tie = next(iter(self._shared.ties.dense.get(name, ())), None)
            handles[table["name"]] = TableHandle(name, table["num_embeddings"], table["embedding_dim"], tie)
        return handles

    def _look_up(self, features: Any) -> tuple[KeyedJaggedTensor, list[torch.Tensor], list[torch.Tensor]]:
        """The features, the output matrices, and each sequence's lengths."""
        if torch.compiler.is_compiling():
            outside_graph: Callable[..., Any] = torch.compiler.disable(self._run)
            return outside_graph(features)  # type: ignore[no-any-return]
        return self._run(features)

    @entry_point
    def _run(self, features: Any) -> tuple[KeyedJaggedTensor, list[torch.Tensor], list[torch.Tensor]]:
        engine = self._engine
        try:
            features = _as_keyed_jagged_tensor(features)
            on_gpu = self._gpu is not None
            batch = native_batch(features, with_weights=self._reads_weights, needed_keys=self._features, on_gpu=on_gpu)
        except Exception:
            engine.sit_out()  # The other ranks of a group are waiting for this one's shards.
            raise
        ids = features.values()
        if self._gpu is None:
            capsules, length_capsules, skipped = engine.forward(batch)
            matrices, lengths = list(map(torch.from_dlpack, capsules)), list(map(torch.from_dlpack, length_capsules))
        else:
            matrices, lengths, skipped = forward_on_gpu(engine, batch, ids.device if ids.is_cuda else self._gpu)
        if skipped:
            # One step under the GIL. A lock could be held at a fork, or when a signal's handler calls this.
            self.__dict__["skipped_ids"] += skipped
        device = ids.device if ids.is_cuda else self._device
        return features, [_on(device, matrix) for matrix in matrices], [_on(device, vector) for vector in lengths]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._device = fn(torch.empty(0, device=self._device)).device
        super()._apply(fn, recurse)
        return self

    @entry_point
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        own = prefix_of(self._path)
        for name, rows in resident_rows(self.live).items():
            if name.startswith(own):
                is_lazy = isinstance(destination, LazyState)
                destination[prefix + name.removeprefix(own)] = (
                    rows if is_lazy else interruptibly(rows.read, 0, rows.shape[0])
                )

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
        others: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, others, error_msgs)
        used = take_tables(self._shared, self._path, state_dict, prefix, missing_keys)
        # TorchRec's quantized modules also list their kernels' bookkeeping.
        unexpected_keys.extend(key for key in others if key not in used and not key.startswith(f"{prefix}tbes."))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the tables, and so sees their updates and reloads."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(torch.nn.Module.__getstate__(self), memo))
        return twin

    def __reduce__(self) -> NoReturn:
        raise WrongTypeError("a sharded collection cannot be pickled; save its state_dict(), or use shardwright.export")


class ShardedEmbeddingBagCollection(ShardedCollection, EmbeddingBagCollectionInterface):  # type: ignore[misc]
    """In place of an EmbeddingBagCollection, with or without position weights."""

    def __init__(self, shared: SharedEngine, path: str, replaced: Any) -> None:
        super().__init__(shared, path, replaced.embedding_bag_configs())
        self._is_weighted: bool = replaced.is_weighted()
        self._dims = [dim for _, dim in self._engine.outputs()]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Columns are in table order, then feature order, as in the float module."""
        _, (values,), _ = self._look_up(features)
        return KeyedTensor(self._names, self._dims, values)

    @property
    def embedding_bags(self) -> dict[str, TableHandle]:
        return self._table_handles()

    def embedding_bag_configs(self) -> list[Any]:
        return self._table_configs

    def is_weighted(self) -> bool:
        return self._is_weighted


class ShardedEmbeddingCollection(ShardedCollection, EmbeddingCollectionInterface):  # type: ignore[misc]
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
    def embeddings(self) -> dict[str, TableHandle]:
        return self._table_handles()

    def embedding_configs(self) -> list[Any]:
        return self._table_configs

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_dim(self) -> int:
        return self._embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self._names)
        return [[next(names) for _ in table["feature_names"]] for table in self.module_config["tables"]]
