"""Reads the pickle of a `torch.save` archive, for its tensors' layouts alone.

Every name that the pickle may use has a stand-in here, so nothing is imported or called on its behalf. `torch.load`
is no help: it reads or maps whole tensors, and what it tells of their places differs from version to version.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import torch

from shardwright._errors import InvalidInputError

_STORAGE_TYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}


class Layout(NamedTuple):
    record: str | None  # Of the archive's "data" folder. None for a tensor on the meta device.
    dtype: torch.dtype
    offset: int  # In elements, as the strides are.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _tensor(record: str, dtype: Any, offset: Any, shape: Any, strides: Any, flags: Any = None) -> Layout:
    numbers = (offset, *shape, *strides)
    if (
        not isinstance(dtype, torch.dtype)
        or len(shape) != len(strides)
        or any(type(n) is not int or n < 0 for n in numbers)
    ):
        raise ValueError("a tensor's layout is malformed")
    if flags and any(flags.values()):
        raise ValueError("a tensor is a negated or conjugated view")
    return Layout(record, dtype, offset, tuple(shape), tuple(strides))


def _stand_ins() -> dict[str, Callable[..., object]]:
    """Made anew for each file, since a pickle can set attributes on them."""

    def tensor_v2(
        storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None
    ) -> Layout:
        return _tensor(storage[0], storage[1], offset, shape, strides, flags)

    def tensor_v3(
        storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, dtype: Any, flags: Any = None
    ) -> Layout:
        return _tensor(storage[0], dtype, offset, shape, strides, flags)

    def subclass(rebuild: Any, _type: Any, arguments: Any, state: Any) -> object:
        """TorchRec's INT4 and INT2 weights are wrappers, with their bytes in `elem`."""
        return rebuild(*arguments) or (state[0] if isinstance(state, tuple) else state)["elem"]

    stand_ins: dict[str, Callable[..., object]] = {
        "collections.OrderedDict": OrderedDict,
        "torch.Size": tuple,
        "torch._tensor._rebuild_from_type_v2": subclass,
        "torch._utils._rebuild_meta_tensor_no_storage": lambda dtype, *_: Layout(None, dtype, 0, (), ()),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._utils._rebuild_tensor_v2": tensor_v2,
        "torch._utils._rebuild_tensor_v3": tensor_v3,
    }
    # Plain values, which are left out, and the parts of a wrapper.
    ignored = ["_codecs.encode", "collections.Counter", "torch.Tensor", "torch.device"]
    ignored += [
        f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("bytearray", "complex", "set")
    ]
    ignored += ["torch._utils._rebuild_wrapper_subclass", "torch.serialization._get_layout"]
    ignored += ["torchrec.tensor_types.UInt2Tensor", "torchrec.tensor_types.UInt4Tensor"]
    return stand_ins | dict.fromkeys(ignored, lambda *_: None)


def named_dtype(module: str, name: str) -> torch.dtype | None:
    found = vars(torch).get(name) if module == "torch" else None
    return found if isinstance(found, torch.dtype) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], origin: str) -> None:
        super().__init__(file)
        self._origin = origin
        self._stand_ins = _stand_ins()

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return torch.uint8
        if found := self._stand_ins.get(f"{module}.{name}") or named_dtype(module, name):
            return found
        raise InvalidInputError(
            f"{self._origin!r} holds more than plain weights, and loading it would run {f'{module}.{name}'!r}; save "
            "model.state_dict() alone, or a sharded model with torch.distributed.checkpoint"
        )

    def persistent_load(self, storage: Any) -> tuple[str, torch.dtype]:
        _, dtype, record, *_ = storage
        return str(record), dtype


def read_layouts(file: IO[bytes], origin: str) -> dict[str, Layout]:
    """Tensors in nested dicts are named with dots between the keys. A pickle of one tensor names it ""."""
    try:
        return dict(_flatten(_Unpickler(file, origin).load(), ()))
    except InvalidInputError:
        raise
    except (
        pickle.UnpicklingError,
        EOFError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise InvalidInputError(f"{origin!r} cannot be read as weights: {error}") from error


def _flatten(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, Layout]]:
    if isinstance(value, Layout):
        yield ".".join(keys), value
    elif isinstance(value, dict):
        for key, inner in dict.items(value):
            yield from _flatten(inner, (*keys, str(key)))
