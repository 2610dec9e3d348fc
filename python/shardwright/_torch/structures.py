"""Entries of a state_dict that are not plain tensors, such as a quantized layer's packed weight and bias.

Their tensors go into the file by themselves. What holds them together goes into its metadata, as docs/formats.md says.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardwright._calls import warn
from shardwright._errors import InvalidInputError
from shardwright._torch.weights import LiveRows, Rows

METADATA_KEY = "shardwright.structures"
QUANTIZED_TYPES = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_MOST_LISTED = 10


@dataclass(frozen=True)
class Quantized:
    """One of PyTorch's quantized tensors. Without an axis, the scale and zero point are numbers."""

    int_repr: Any
    scale: Any
    zero_point: Any
    axis: int | None


@dataclass(frozen=True)
class Foreign:
    """A value that a checkpoint cannot hold."""

    what: str
    holds_weights: bool = False


class _LeftOutError(Exception):
    pass


def flatten_state(state: Mapping[str, object], origin: str) -> tuple[dict[str, Rows], dict[str, str]]:
    """The tensors and the metadata. Settings are left out with a warning, and weights that would be lost refused."""
    tensors: dict[str, Rows] = {}
    structures, left_out = {}, []
    for name, value in state.items():
        parts: dict[str, Rows] = {}
        try:
            structure = _encode(value, name, parts, origin)
        except _LeftOutError as error:
            if _holds_tensors(value):
                raise InvalidInputError(
                    f"{name!r} in {origin} has {error} among its tensors, which cannot be kept"
                ) from None
            left_out.append(f"{name!r} ({error})")
            continue
        if not parts and "_extra_state" not in name.split(".") and not isinstance(value, torch.dtype):
            left_out.append(f"{name!r} ({type(value).__name__})")
        elif structure != {"tensor": name}:
            structures[name] = structure
        if clashes := parts.keys() & tensors.keys():
            raise InvalidInputError(f"{origin} has two tensors that would both be named {min(clashes)!r}")
        tensors |= parts
    note_left_out(left_out, origin)
    return tensors, {METADATA_KEY: json.dumps(structures, sort_keys=True)} if structures else {}


def note_left_out(entries: list[str], origin: str) -> None:
    if entries:
        more = f" and {len(entries) - _MOST_LISTED} more" if len(entries) > _MOST_LISTED else ""
        warn(f"these entries of {origin} are not weights, and were skipped: {', '.join(entries[:_MOST_LISTED])}{more}")


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor | Quantized) or hasattr(type(value), "read") and hasattr(value, "shape")


def _holds_tensors(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_tensors, value.values() if isinstance(value, dict) else value))
    return _is_tensor(value)


def _encode(value: Any, name: str, parts: dict[str, Rows], origin: str) -> Any:
    def inner(part: object, key: object) -> Any:
        return _encode(part, f"{name}.{key}", parts, origin)

    if isinstance(value, torch.ScriptObject):
        value = Foreign("a TorchScript object, as a quantized LSTM has", holds_weights=True)
    elif isinstance(value, torch.Tensor) and value.is_quantized:
        value = _take_apart(value)
    if isinstance(value, Foreign) and value.holds_weights:
        raise InvalidInputError(f"{name!r} in {origin} is {value.what}, so its values cannot be kept")
    if isinstance(value, Quantized):
        return {"quantized": {key: inner(part, key) for key, part in vars(value).items()}}
    if _is_tensor(value):
        parts[name] = LiveRows(name, value) if isinstance(value, torch.Tensor) else value
        return {"tensor": name}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [inner(part, i) for i, part in enumerate(value)]}
    if isinstance(value, dict):
        return {"dict": [[inner(key, "key"), inner(part, key)] for key, part in value.items()]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise _LeftOutError(value.what if isinstance(value, Foreign) else f"a {type(value).__name__}")


def _take_apart(tensor: torch.Tensor) -> Quantized | Foreign:
    if tensor.dtype not in QUANTIZED_TYPES:
        return Foreign(f"a {tensor.dtype} tensor", holds_weights=True)
    if tensor.qscheme() == torch.per_tensor_affine:
        return Quantized(tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point(), None)
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return Quantized(tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis())


def rebuild(structure: Any, tensors: Mapping[str, Rows]) -> Any:
    """The entry of a state_dict that a structure describes."""
    if not isinstance(structure, dict):
        return structure
    ((kind, content),) = structure.items()
    if kind == "tensor":
        rows = tensors[content]
        return rows.read(0, rows.shape[0] if rows.shape else 1)
    if kind == "dtype" and isinstance(dtype := vars(torch)[content], torch.dtype):
        return dtype
    if kind == "dict":
        return {rebuild(key, tensors): rebuild(part, tensors) for key, part in content}
    if kind == "quantized":
        codes, scale, zero_point, axis = vars(
            Quantized(**{k: rebuild(p, tensors) for k, p in content.items()})
        ).values()
        if axis is None:
            return torch._make_per_tensor_quantized_tensor(codes, scale, zero_point)
        return torch._make_per_channel_quantized_tensor(codes, scale, zero_point, axis)
    return {"list": list, "tuple": tuple}[kind](rebuild(part, tensors) for part in content)
