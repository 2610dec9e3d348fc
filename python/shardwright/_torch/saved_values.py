"""Turns what a pickle held into named values: tensors, parts of sharded tensors, plain values, and foreign objects."""

from collections.abc import Callable, Iterator
from typing import Any

from shardwright._torch.block_rows import Block, BlockRows, MeshPart
from shardwright._torch.saved_layouts import Layout, StandIn, Storage, attributes, make_layout
from shardwright._torch.structures import QUANTIZED_TYPES, Foreign, Quantized

Place = Callable[[str, Layout], Any]  # Finds a tensor in its file.

# These are plain values, which need no note when they lie beside the model.
_PLAIN = ("_codecs.encode", "builtins.", "collections.Counter", "torch.device")


def list_values(saved: object, place: Place) -> dict[str, object]:
    """Nested dicts and whole modules give names with dots between the keys. A pickle of one tensor names it ""."""
    return {name: _convert(value, name, place) for name, value in _flatten(saved, ())}


def _flatten(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    children = None if keys[-1:] and keys[-1].rpartition(".")[2] == "_extra_state" else _children(value)
    if children is None:
        yield ".".join(keys), value
    for key, inner in (children or {}).items():
        yield from _flatten(inner, (*keys, str(key)))


def _children(value: object) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return dict(dict.items(value))
    if not isinstance(value, StandIn) or not _holds_tensors(value):
        return None
    own = attributes(value.state)
    if {"_parameters", "_buffers", "_modules"} <= own.keys():
        parts = own["_parameters"] | own["_buffers"] | own["_modules"]
        return {name: part for name, part in parts.items() if part is not None and name not in _volatile(own)}
    return value.entries or None


def _volatile(module: dict[str, Any]) -> list[str]:
    """The buffers that a state_dict leaves out."""
    names = module.get("_non_persistent_buffers_set", ())
    return list(next(iter(names.arguments), ()) if isinstance(names, StandIn) else names)


def _holds_tensors(root: object) -> bool:
    waiting, seen = [root], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, Layout | Storage):
            return True
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, StandIn):
            waiting += [value.arguments, value.state, value.entries]
        elif isinstance(value, dict | list | tuple):
            waiting += dict.values(value) if isinstance(value, dict) else value
    return False


def _convert(value: Any, name: str, place: Place) -> object:
    if isinstance(value, Layout):
        return place(name, value)
    if isinstance(value, Storage):
        return Foreign("a bare storage", holds_weights=True)
    if isinstance(value, list | tuple):
        return type(value)(_convert(part, f"{name}.{index}", place) for index, part in enumerate(value))
    if isinstance(value, dict):
        return {key: _convert(part, f"{name}.{key}", place) for key, part in dict.items(value)}
    if not isinstance(value, StandIn):
        return Foreign(f"the class or function {value.origin!r}") if hasattr(value, "origin") else value
    kind, own = value.origin.rpartition(".")[2], attributes(value.state)
    if "elem" in own:  # TorchRec's INT4 and INT2 weights are wrappers around their bytes.
        return _convert(own["elem"], name, place)
    if kind == "_rebuild_qtensor":
        return _quantized(value.arguments, name, place)
    if kind == "ShardedTensor":
        shards = [attributes(shard.state) for shard in value.state[0]]
        parts = [(attributes(shard["metadata"].state)["shard_offsets"], shard["tensor"]) for shard in shards]
        return _blocks(value, parts, name, place)
    if kind == "DTensor":
        return _dtensor(value, name, place)
    if value.origin.startswith(_PLAIN) and not _holds_tensors(value):
        return set()
    return Foreign(
        f"a {'NumPy value' if value.origin.startswith('numpy') else repr(value.origin)}", _holds_tensors(value)
    )


def _quantized(arguments: tuple[Any, ...], name: str, place: Place) -> object:
    storage, offset, shape, strides, (_scheme, scale, zero_point, *axis), *_ = arguments
    if storage.dtype not in QUANTIZED_TYPES:
        return Foreign(f"a {storage.dtype} tensor", holds_weights=True)
    codes = place(name, make_layout(storage.record, QUANTIZED_TYPES[storage.dtype], offset, shape, strides))
    return Quantized(codes, _convert(scale, name, place), _convert(zero_point, name, place), next(iter(axis), None))


def _blocks(whole: StandIn, parts: list[tuple[Any, Layout]], name: str, place: Place) -> object:
    blocks = []
    for offsets, layout in parts:
        if isinstance(rows := place(name, layout), Foreign):
            return rows
        blocks.append(Block.of(offsets, rows))
    dtype, shape = whole.arguments
    return BlockRows(name, dtype, tuple(shape), blocks)


def _dtensor(value: StandIn, name: str, place: Place) -> object:
    own = attributes(value.state)
    local, spec = own["_local_tensor"], attributes(own["_spec"].state)
    if isinstance(local, StandIn):  # TorchRec's LocalShardsWrapper, which knows where its shards lie.
        wrapper = attributes(local.state)
        offsets = [chunk.state["offsets"] for chunk in wrapper["_storage_meta"].state["chunks"]]
        return _blocks(value, list(zip(offsets, wrapper["_local_shards"], strict=True)), name, place)
    kinds = [placement.origin.rpartition(".")[2] for placement in spec["placements"]]
    if odd := [kind for kind in kinds if kind not in ("Shard", "Replicate")]:
        return Foreign(f"a DTensor with a {odd[0]} placement (use torch.distributed.checkpoint)", holds_weights=True)
    if any(list(entry.arguments[1]) != sorted(entry.arguments[1]) for entry in spec.get("shard_order") or ()):
        return Foreign("a DTensor with its own shard order (use torch.distributed.checkpoint)", holds_weights=True)
    if isinstance(rows := place(name, local), Foreign):
        return rows
    dims = tuple(
        int(attributes(placement.state)["dim"]) if kind == "Shard" else None
        for kind, placement in zip(kinds, spec["placements"], strict=True)
    )
    coordinate = attributes(spec["mesh"].state)["_coordinate_on_dim"]
    dtype, shape = value.arguments
    if coordinate is None:  # The rank is outside the mesh.
        return BlockRows(name, dtype, tuple(shape), [])
    if not len(coordinate) == len(dims) or not all(type(at) is int and at >= 0 for at in coordinate):
        raise ValueError("a DTensor's place in its mesh is malformed")
    return MeshPart(rows, tuple(shape), dims, tuple(coordinate))
