"""Reads PyTorch's pickles with no code run on their behalf.

Every name that a pickle uses gets a stand-in here, so nothing is imported or called. `torch.load` is no help: it reads
or maps whole tensors, refuses settings objects, and what it tells of tensors' places differs from version to version.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, Self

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
    "QInt32Storage": torch.qint32,
    "QInt8Storage": torch.qint8,
    "QUInt2x4Storage": torch.quint2x4,
    "QUInt4x2Storage": torch.quint4x2,
    "QUInt8Storage": torch.quint8,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}


class Layout(NamedTuple):
    record: str | None  # The key of its storage. None for a tensor on the meta device.
    dtype: torch.dtype
    offset: int  # In elements, as the strides are.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Storage(NamedTuple):
    record: str
    dtype: torch.dtype


class StandIn:
    """Stands in for any other class or function, and only keeps what it is given."""

    origin = ""  # What it stands in for, such as "argparse.Namespace".
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]  # Those of a dict, or by their index those of a list or set.

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        self = object.__new__(cls)
        self.arguments, self.state, self.entries = arguments, None, {}
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def append(self, value: object) -> None:
        self.entries[len(self.entries)] = value

    add = append

    def __call__(self, *arguments: object) -> Self:
        return type(self)(*arguments)


def attributes(state: Any) -> dict[str, Any]:
    """Of a pickled object's state. One with slots has a pair of dicts."""
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}


def make_layout(record: str, dtype: Any, offset: Any, shape: Any, strides: Any, flags: Any = None) -> Layout:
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


def _stand_in(origin: str) -> type[StandIn]:
    """Made anew each time, since a pickle can set a class's attributes."""
    return type("StandIn", (StandIn,), {"origin": origin})


def _functions() -> dict[str, Callable[..., object]]:
    """Made anew for each file, since a pickle can set attributes on them."""

    def tensor_v2(
        storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any = None, _hooks: Any = None, flags: Any = None
    ) -> Layout:
        return make_layout(storage.record, storage.dtype, offset, shape, strides, flags)

    def tensor_v3(
        storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, dtype: Any, flags: Any = None
    ) -> Layout:
        return make_layout(storage.record, dtype, offset, shape, strides, flags)

    def subclass(rebuild: Any, kind: Any, arguments: Any, state: Any) -> object:
        """A wrapper has no storage of its own. Its stand-in's arguments are its type and shape."""
        inner = rebuild(*arguments)
        if isinstance(inner, Layout):
            return inner
        wrapper = _stand_in(kind.origin)(*arguments[1:3])
        wrapper.state = state
        return wrapper

    return {
        "builtins.getattr": lambda owner, name: _stand_in(f"{getattr(owner, 'origin', 'object')}.{name}"),
        "collections.OrderedDict": OrderedDict,
        "torch.Size": tuple,
        "torch._tensor._rebuild_from_type_v2": subclass,
        "torch._utils._rebuild_meta_tensor_no_storage": lambda dtype, *_: Layout(None, dtype, 0, (), ()),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._utils._rebuild_tensor": tensor_v2,
        "torch._utils._rebuild_tensor_v2": tensor_v2,
        "torch._utils._rebuild_tensor_v3": tensor_v3,
    }


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 pickled NumPy's bytes as text.
        self._functions = _functions()
        self.storages: dict[str, tuple[torch.dtype, int]] = {}  # By key, the type and number of elements.

    def find_class(self, module: str, name: str) -> Any:
        module = "builtins" if module == "__builtin__" else module
        if module in ("torch", "torch.cuda", "torch.storage") and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return self._functions.get(f"{module}.{name}") or _stand_in(f"{module}.{name}")

    def persistent_load(self, saved: Any) -> object:
        if saved[0] == "module":  # The first format keeps the source of each module's class.
            return saved[1]
        _, dtype, record, _device, count, *view = saved
        if any(view) or not isinstance(dtype, torch.dtype) or type(count) is not int or count < 0:
            raise ValueError("a storage is malformed, or is a view as PyTorch 0.3 saved them")
        self.storages[str(record)] = dtype, count
        return Storage(str(record), dtype)


@contextmanager
def unpickling(origin: str) -> Iterator[None]:
    """A pickle can give any value where another is expected."""
    try:
        yield
    except InvalidInputError:
        raise
    except (
        pickle.UnpicklingError,
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise InvalidInputError(f"{origin!r} cannot be read as weights: {error}") from error
