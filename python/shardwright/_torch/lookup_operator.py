"""Lookups as PyTorch operators, which torch.compile and torch.export record in their graphs.

A graph names the collection by a handle. That is random, so a saved graph can never reach another model's tables.
"""

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwright._errors import InvalidInputError
from shardwright._torch.torchrec_api import KeyedJaggedTensor

_collections: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def register(collection: torch.nn.Module) -> str:
    handle = uuid.uuid4().hex
    _collections[handle] = collection
    return handle


def record(handle: str, features: KeyedJaggedTensor, outputs: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The matrices, and the lengths of any sequences."""
    lengths, weights = features.lengths_or_none(), features.weights_or_none()
    inverse_keys, inverse_indices = features.inverse_indices_or_none() or ([], None)
    results = torch.ops.shardwright.lookup(
        handle,
        features.keys(),
        features.values(),
        features.offsets().diff() if lengths is None else lengths.flatten(),
        None if weights is None else weights.detach(),
        features.stride_per_key() if features.variable_stride_per_key() else [],
        inverse_keys,
        inverse_indices,
    )
    return results[:outputs], results[outputs:]


def _find(handle: str) -> Any:
    if (collection := _collections.get(handle)) is None:
        raise InvalidInputError(
            "this graph looks ids up in a sharded model that has been dropped, or that is in another process; keep "
            "the model, or trace it again here"
        )
    return collection


def _look_up(
    handle: str,
    keys: list[str],
    values: torch.Tensor,
    lengths: torch.Tensor,
    weights: torch.Tensor | None,
    stride_per_key: Sequence[int],
    inverse_keys: list[str],
    inverse_indices: torch.Tensor | None,
) -> list[torch.Tensor]:
    features = KeyedJaggedTensor(
        keys,
        values,
        weights,
        lengths,
        stride_per_key_per_rank=[[stride] for stride in stride_per_key] or None,
        inverse_indices=None if inverse_indices is None else (inverse_keys, inverse_indices),
    )
    matrices, sequence_lengths = _find(handle)._run(features)
    return [*matrices, *(vector.flatten() for vector in sequence_lengths)]


def _fake_look_up(
    handle: str,
    keys: list[str],
    values: torch.Tensor,
    lengths: torch.Tensor,
    weights: torch.Tensor | None,
    stride_per_key: Sequence[int],
    inverse_keys: list[str],
    inverse_indices: torch.Tensor | None,
) -> list[torch.Tensor]:
    bags = stride_per_key or [lengths.shape[0] // len(keys) for _ in keys]
    samples = next(iter(bags), 0) if inverse_indices is None else inverse_indices.shape[1]
    return list(_find(handle)._fake_outputs(values, samples, dict(zip(keys, bags, strict=True))))


def _embed(handle: str, ids: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None) -> torch.Tensor:
    return _find(handle)._embed_now(ids, offsets, weights)


def _fake_embed(handle: str, ids: torch.Tensor, offsets: torch.Tensor | None, _: torch.Tensor | None) -> torch.Tensor:
    table = _find(handle)
    return ids.new_empty(
        table._output_shape(ids, offsets), dtype=table.output_dtype(), device=table._output_device(ids)
    )


def _define(name: str, schema: str, kernel: Callable[..., Any], fake_kernel: Callable[..., Any]) -> None:
    # The tables can change between calls, so no pass may fold a lookup of constant ids, or capture it in a CUDA graph.
    torch.library.define(name, schema, tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe))
    torch.library.register_kernel(name, None, kernel)
    torch.library.register_fake(name, fake_kernel)


_define(
    "shardwright::lookup",
    "(str collection, str[] keys, Tensor values, Tensor lengths, Tensor? weights, SymInt[] stride_per_key, "
    "str[] inverse_keys, Tensor? inverse_indices) -> Tensor[]",
    _look_up,
    _fake_look_up,
)
_define(
    "shardwright::embed",
    "(str table, Tensor input, Tensor? offsets, Tensor? per_sample_weights) -> Tensor",
    _embed,
    _fake_embed,
)
