"""Finds what shares a weight with each table."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from shardwright._torch.collections import Collection
from shardwright._torch.kinds import base_of, unwrapped
from shardwright._torch.ties import DenseTie, Ties
from shardwright._torch.weights import prefix_of


def find_ties(collections: Sequence[Collection], outside: Sequence[tuple[str, Any]]) -> Ties:
    """`outside` has the path and module of all that stays in the model."""
    ties = Ties()
    tables: dict[Hashable, list[str]] = defaultdict(list)
    by_storage: dict[Hashable, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    for name, weight in _table_weights(collections, ties):
        identity = _identity(weight)
        if identity not in tables and isinstance(weight, torch.Tensor):
            by_storage[_storage(weight)].append((name, weight))
        tables[identity].append(name)
    ties.groups = [names for names in tables.values() if len(names) > 1]

    def loosen(weight: torch.Tensor, other: str) -> None:
        ties.loose |= dict.fromkeys(tables[_identity(weight)], other)

    for sharers in by_storage.values():
        sharers.sort(key=lambda pair: _span(pair[1]).start)
        furthest = sharers[0]
        for name, weight in sharers[1:]:
            if _overlap(weight, furthest[1]):
                loosen(weight, furthest[0])
                loosen(furthest[1], name)
            furthest = max(furthest, (name, weight), key=lambda pair: _span(pair[1]).stop)

    for name, holder, key, is_registered in _dense_tensors(outside, collections):
        tensor = holder[key]
        if is_registered and tensor.is_floating_point() and _identity(tensor) in tables:
            for table in tables[_identity(tensor)]:
                ties.dense.setdefault(table, []).append(DenseTie(name, holder, key))
            continue
        for _, weight in by_storage.get(_storage(tensor), ()):
            if _overlap(weight, tensor):
                loosen(weight, name)
    return ties


def _table_weights(collections: Sequence[Collection], ties: Ties) -> Iterator[tuple[str, object]]:
    """A sharded table has no weight. It goes by a tensor that is tied to it, or by its place in the engine."""
    for collection in collections:
        path = collection.paths[0]
        for table, module in collection.table_modules():
            held = unwrapped(module)._parameters | unwrapped(module)._buffers
            yield f"{path}/{table['name']}", getattr(held.get("weight"), "elem", held.get("weight", object()))
        if collection.base is None:
            shared, config = collection.module._shared, collection.module.module_config
            for table in config["tables"]:
                name, earlier = f"{path}/{table['name']}", f"{config['path']}/{table['name']}"
                if earlier in shared.ties.loose:
                    ties.loose[name] = shared.ties.loose[earlier]
                dense = shared.ties.dense.get(earlier)
                yield name, dense[0].tensor if dense else (shared, table.get("tied_to", earlier))


def _dense_tensors(
    outside: Sequence[tuple[str, Any]], collections: Sequence[Collection]
) -> Iterator[tuple[str, dict[str, Any], str, bool]]:
    bases = {collection.module: collection.base for collection in collections}
    for path, module in outside:
        own = base.own_names if (base := bases.get(module) or base_of(module)) else frozenset()
        for holder in (module._parameters, module._buffers, vars(module)):
            for key, value in holder.items():
                if isinstance(value, torch.Tensor) and key not in own:
                    yield prefix_of(path) + key, holder, key, holder is not vars(module)


def _has_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not tensor.is_meta and not tensor.is_nested and tensor.numel() > 0


def _identity(weight: object) -> Hashable:
    if not isinstance(weight, torch.Tensor):
        return weight
    if not _has_memory(weight):
        return id(weight)
    return weight.device, weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def _storage(tensor: torch.Tensor) -> Hashable:
    return (tensor.device, tensor.untyped_storage().data_ptr()) if _has_memory(tensor) else id(tensor)


def _span(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    if not _has_memory(tensor):
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    a, b = _span(first), _span(second)
    return max(a.start, b.start) < min(a.stop, b.stop)
