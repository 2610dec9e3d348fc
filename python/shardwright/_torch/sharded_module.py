"""What all the modules that take the place of a model's own have in common."""

import json
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from shardwright import _native
from shardwright._calls import entry_point, interruptibly
from shardwright._config import Config
from shardwright._errors import InvalidInputError
from shardwright._torch import lookup_operator
from shardwright._torch.attachments import new_with_methods_of
from shardwright._torch.gpus import forward_on_gpu
from shardwright._torch.shared_engine import SharedEngine
from shardwright._torch.state_loading import take_tables
from shardwright._torch.table_handles import TableHandle
from shardwright._torch.weights import DTYPES, DenseState, LazyState, prefix_of, resident_rows

CPU = torch.device("cpu")


def is_traced() -> bool:
    """By torch.compile, torch.export or make_fx."""
    if torch.compiler.is_dynamo_compiling():
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        return get_proxy_mode() is not None or torch._guards.active_fake_mode() is not None
    return False


def refuse_other_tracers(ids: Any) -> None:
    """They would record this one batch's embeddings as constants."""
    if torch.jit.is_tracing() or isinstance(ids, torch.fx.Proxy):
        raise InvalidInputError("a sharded table cannot be traced by torch.jit or torch.fx; use torch.export")


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.device == device else tensor.to(device)


class ShardedState(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """A module whose state_dict has the engine's tensors of the collection at `path` that start with `held`."""

    def __init__(self, shared: SharedEngine, path: str, held: str) -> None:
        super().__init__()
        self._shared, self._path, self._held = shared, path, held

    def _is_ignored(self, name: str) -> bool:
        """Whether an entry of a state_dict, below this module, is of no use for serving."""
        return name.startswith("tbes.")  # TorchRec's quantized modules also list their kernels' bookkeeping.

    @entry_point
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(destination, DenseState):
            return
        for name, rows in resident_rows(self._shared.live).items():
            if name.startswith(self._held):
                is_lazy = isinstance(destination, LazyState)
                destination[prefix + name.removeprefix(self._held)] = (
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
        used = take_tables(self._shared, self._path, self._held, state_dict, prefix, missing_keys)
        unexpected_keys.extend(k for k in others if k not in used and not self._is_ignored(k.removeprefix(prefix)))


class ShardedCollection(ShardedState):
    """Quantized, sharded tables. `forward` may be called from many threads, and releases the GIL unless it is brief.

    Its tables are not parameters. Its state_dict is a copy of the tables, as TorchRec's unsharded
    quantized module has them; `load_state_dict` takes that, the split form, or float tables.
    """

    def __init__(self, shared: SharedEngine, path: str) -> None:
        super().__init__(shared, path, prefix_of(path))
        self.skipped_ids = 0  # In all calls so far, under bad_ids="skip".
        self._handle = lookup_operator.register(self)
        gpu = self._engine.gpu()
        # A PyTorch without CUDA gets the outputs of a GPU on the host.
        self._gpu = torch.device("cuda", gpu) if gpu is not None and torch.cuda.is_available() else None
        self._device = self._gpu or CPU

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
            + (f"{table['id_map']['kind']} id map, " if "id_map" in table else "")
            + f"{sharding['sharding_type']} on ranks {sharding['ranks']}"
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

    def _native_batch(self, *arguments: Any) -> tuple[_native.Batch, torch.Tensor]:
        """Checks the arguments of `_run`. Returns their batch, and its ids."""
        raise NotImplementedError

    @entry_point
    def _run(self, *arguments: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The output matrices, and each sequence's lengths."""
        engine = self._engine
        try:
            batch, ids = self._native_batch(*arguments)
        except Exception:
            engine.sit_out()  # The other ranks of a group are waiting for this one's shards.
            raise
        if self._gpu is None:
            capsules, length_capsules, skipped = engine.forward(batch)
            matrices, lengths = list(map(torch.from_dlpack, capsules)), list(map(torch.from_dlpack, length_capsules))
        else:
            matrices, lengths, skipped = forward_on_gpu(engine, batch, ids.device if ids.is_cuda else self._gpu)
        if skipped:
            self._count_skipped(skipped)
        device = self._output_device(ids)
        return [_on(device, matrix) for matrix in matrices], [_on(device, vector) for vector in lengths]

    def _count_skipped(self, ids: int) -> None:
        # One step under the GIL. A lock could be held at a fork, or when a signal's handler calls this.
        self.__dict__["skipped_ids"] += ids

    def _output_device(self, ids: torch.Tensor) -> torch.device:
        return ids.device if ids.is_cuda else self._device

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._device = fn(torch.empty(0, device=self._device)).device
        super()._apply(fn, recurse)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A deep copy shares the tables, and a pickle holds them; see SharedEngine."""
        if hasattr(self, "_made_from"):
            return new_with_methods_of, self._made_from, self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = lookup_operator.register(self)
