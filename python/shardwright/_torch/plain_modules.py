"""The modules that take the place of nn.EmbeddingBag and nn.Embedding."""

from collections.abc import Callable
from typing import Any, Self

import torch

from shardwright import _native
from shardwright._errors import InvalidInputError
from shardwright._torch.batches import share
from shardwright._torch.sharded_module import ShardedCollection, is_traced, refuse_other_tracers
from shardwright._torch.shared_engine import SharedEngine


class PlainTable(ShardedCollection):
    def __init__(self, shared: SharedEngine, path: str, replaced: Any) -> None:
        super().__init__(shared, path)
        for name in ("embedding_dim", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"):
            setattr(self, name, getattr(replaced, name))
        self._keys = self.module_config["tables"][0]["feature_names"]
        self._dtype = super().output_dtype()

    @property
    def num_embeddings(self) -> int:
        return int(self.module_config["tables"][0]["num_embeddings"])

    @property
    def weight(self) -> Any:
        (handle,) = self._table_handles().values()
        return handle.weight

    def output_dtype(self) -> torch.dtype:
        """It follows `to()`, as a weight's would."""
        return self._dtype

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)

    def _output_shape(self, ids: torch.Tensor, offsets: torch.Tensor | None) -> tuple[int, ...]:
        raise NotImplementedError

    def _embed(self, ids: Any, offsets: Any, weights: Any) -> torch.Tensor:
        if is_traced():
            weights = None if weights is None else weights.detach()
            return torch.ops.shardwright.embed(self._handle, ids, offsets, weights)
        return self._embed_now(ids, offsets, weights)

    def _embed_now(self, ids: Any, offsets: Any, weights: Any) -> torch.Tensor:
        (rows,), _ = self._run(ids, offsets, weights)
        return rows.view(self._output_shape(ids, offsets)).to(self._dtype)

    def _check_indices(self, name: str, tensor: Any) -> None:
        refuse_other_tracers(tensor)
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in (torch.int32, torch.int64):
            found = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise InvalidInputError(f"the {name} of {self._path!r} must be an int32 or int64 tensor, not {found}")

    def _batch_of(self, ids: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None) -> _native.Batch:
        on_gpu = self._gpu is not None
        shared_weights = None if weights is None else share(weights.detach().float(), on_gpu)
        return _native.Batch(self._keys, share(ids, on_gpu), None, share(offsets, on_gpu), shared_weights, (), None)


class ShardedEmbedding(PlainTable):
    """In place of an nn.Embedding."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if getattr(input, "is_nested", False) is True:
            rows = self._embed(input.values(), None, None)
            return torch.nested.nested_tensor_from_jagged(rows, input.offsets(), input.lengths())
        return self._embed(input, None, None)

    def _output_shape(self, ids: torch.Tensor, offsets: torch.Tensor | None) -> tuple[int, ...]:
        return (*ids.shape, self.embedding_dim)

    def _native_batch(self, *arguments: Any) -> tuple[_native.Batch, torch.Tensor]:
        ids, *_ = arguments
        self._check_indices("input", ids)
        return self._batch_of(ids.flatten(), torch.tensor([0, ids.numel()], device="cpu"), None), ids


class ShardedEmbeddingBag(PlainTable):
    """In place of an nn.EmbeddingBag."""

    def __init__(self, shared: SharedEngine, path: str, replaced: Any) -> None:
        super().__init__(shared, path, replaced)
        self.mode: str = replaced.mode
        self.include_last_offset: bool = replaced.include_last_offset

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if getattr(input, "is_nested", False) is True and offsets is None:
            input = input.contiguous()
            offsets = input.offsets() if self.include_last_offset else input.offsets()[:-1]
            weights = None if per_sample_weights is None else per_sample_weights.contiguous().values()
            return self._embed(input.values(), offsets, weights)
        return self._embed(input, offsets, per_sample_weights)

    def _output_shape(self, ids: torch.Tensor, offsets: torch.Tensor | None) -> tuple[int, ...]:
        return (
            ids.shape[0] if offsets is None else offsets.shape[0] - int(self.include_last_offset),
            self.embedding_dim,
        )

    def _native_batch(self, *arguments: Any) -> tuple[_native.Batch, torch.Tensor]:
        ids, offsets, weights = arguments
        self._check_indices("input", ids)
        if offsets is not None:
            self._check_indices("offsets", offsets)
        if (ids.dim(), None if offsets is None else offsets.dim()) not in ((1, 1), (2, None)):
            raise InvalidInputError(f"{self._path!r} takes a matrix of ids, or a vector with a vector of offsets")
        if weights is not None and (self.mode != "sum" or getattr(weights, "shape", None) != ids.shape):
            raise InvalidInputError(f"the per_sample_weights of {self._path!r} need mode 'sum', and the ids' shape")
        if offsets is None:
            offsets = torch.arange(len(ids) + 1, device=ids.device) * ids.shape[1]
        elif not self.include_last_offset:
            offsets = torch.nn.functional.pad(offsets, (0, 1), value=len(ids))
        ids, weights = ids.flatten(), None if weights is None else weights.flatten()
        if self.padding_idx is not None:  # It does not count in a mean either.
            if ((offsets < 0) | (offsets > len(ids))).any() or (offsets.diff() < 0).any():
                raise InvalidInputError(f"the offsets of {self._path!r} must rise from 0 to the {len(ids)} ids")
            is_kept = ids != self.padding_idx
            offsets = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))[offsets]
            ids, weights = ids[is_kept], None if weights is None else weights[is_kept]
        return self._batch_of(ids, offsets, weights), ids
