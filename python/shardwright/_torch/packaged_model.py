"""Serves a package, without the model's source."""

import inspect
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NoReturn, Unpack

import torch
from torch.utils.dlpack import to_dlpack

from shardwright import _native, _planning
from shardwright._calls import entry_point, interruptibly
from shardwright._config import Path, as_path, to_json
from shardwright._describe import Options, describe
from shardwright._errors import InvalidInputError, WrongTypeError
from shardwright._plan import AnyPlan, as_plan
from shardwright._torch.batches import native_batch
from shardwright._torch.file_options import DiskReader, FileOptions
from shardwright._torch.ranks import Ranks
from shardwright._torch.safetensors_files import TORCH_TYPES
from shardwright._torch.shared_engine import SharedEngine
from shardwright._torch.ties import Ties
from shardwright._torch.torchrec_api import KeyedJaggedTensor
from shardwright._torch.weights import SAFETENSORS_TYPES

MANIFEST, TABLES, DENSE, EXAMPLE = "package.json", "model.safetensors", "dense.pt2", "example.safetensors"


@dataclass(frozen=True)
class _Loaded:
    package: _native.Package
    shared: SharedEngine
    signature: inspect.Signature
    features: str | None  # The argument that is a KeyedJaggedTensor.
    output_structure: str
    outputs: list[str]


class PackagedModel(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """What `load` returns. It is called as the original was, from any number of threads, and returns CPU tensors."""

    def __init__(self, folder: Path, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._options = options
        self._loaded = _load(as_path(folder, "the package"), **options)

    @property
    def shared(self) -> SharedEngine:
        return self._loaded.shared

    def replace(self, folder: Path, plan: "AnyPlan | None") -> None:
        """Calls that are under way finish on the old package."""
        options = self._options if plan is None else {**self._options, "sharding_plan": plan}
        self._loaded, self._options = _load(as_path(folder, "the package"), **options), options

    def verify(self) -> float:
        """Raises unless the stored example gives PyTorch's outputs. Returns the largest difference."""
        return interruptibly(self._loaded.package.verify)

    @entry_point
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        loaded = self._loaded
        try:
            given = dict(loaded.signature.bind(*arguments, **keywords).arguments)
        except TypeError as error:
            raise WrongTypeError(f"the model takes {loaded.signature}: {error}") from None
        batch = None
        if name := loaded.features:
            if not isinstance(features := given.pop(name, None), KeyedJaggedTensor):
                raise InvalidInputError(f"{name} is a {type(features).__name__}, but must be a KeyedJaggedTensor")
            batch = native_batch(features, with_weights=True)
        results = loaded.package.forward(batch, [_as_bytes(*item) for item in given.items() if item[1] is not None])
        outputs = [_from_bytes(*result) for result in results]
        if (structure := loaded.output_structure) == "dict":
            return dict(zip(loaded.outputs, outputs, strict=True))
        return outputs[0] if structure == "tensor" else outputs if structure == "list" else tuple(outputs)

    def __reduce__(self) -> NoReturn:
        raise WrongTypeError("a loaded package cannot be pickled or copied; load its folder again")


@entry_point
def load(
    folder: Path,
    *,
    sharding_plan: "AnyPlan | None" = None,
    threads: int = 0,
    bad_ids: Literal["error", "skip"] = "error",
    gpus: Sequence[int] | None = None,
    mmap: bool = False,
    disk_reader: DiskReader | None = None,
    read_timeout: timedelta | None = None,
    **options: Unpack[Options],
) -> PackagedModel:
    """Loads what `package` wrote. A package holds machine code, so trust one as you would a program.

    Args:
        folder: The package.
        sharding_plan, threads, bad_ids, gpus, mmap, disk_reader, read_timeout: As for `shard_quant_model`.
        **options: Those of `describe`, such as `world_size` and `device_memory_size`.
    """
    runtime = Ranks(None, None, gpus).runtime_options(
        threads, bad_ids, False, FileOptions(mmap, disk_reader, read_timeout)
    )
    return PackagedModel(folder, {"sharding_plan": sharding_plan, "runtime": runtime, **options})


def _load(folder: str, sharding_plan: Any, runtime: str, **options: Any) -> _Loaded:
    dense = interruptibly(_native.DenseModel, folder)
    tables = os.path.join(folder, TABLES)
    config = json.loads(interruptibly(_native.reconcile, to_json(describe(tables, **options)), tables))
    plan = (
        _planning.plan(config) if sharding_plan is None else _planning.review(to_json(config), as_plan(sharding_plan))
    )
    engine = interruptibly(
        _native.Engine.from_file, to_json(config), to_json(plan.to_dict()), tables, _native.Runtime(runtime, None)
    )
    package = interruptibly(_native.Package, dense, engine.live())
    shared = SharedEngine(
        config, engine, {config["modules"][0]["path"]: "fp32"}, Ties(loose=dense.fixed_ties()), runtime
    )
    arguments, features, structure, outputs = dense.call_form()
    try:
        # An argument that the example left out, or gave as None, can only be None.
        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in arguments
        ]
        return _Loaded(package, shared, inspect.Signature(parameters), features, structure, outputs)
    except ValueError as error:
        raise InvalidInputError(f"the arguments in {os.path.join(folder, MANIFEST)!r} are damaged: {error}") from error


def _as_bytes(name: str, tensor: Any) -> tuple[str, str, Sequence[int], object]:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in SAFETENSORS_TYPES or tensor.is_meta:
        raise InvalidInputError(f"{name} is a {type(tensor).__name__}, but must be a tensor with values")
    flat = tensor.detach().resolve_neg().cpu().contiguous()
    return (
        name,
        SAFETENSORS_TYPES[flat.dtype],
        flat.shape,
        to_dlpack(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)),
    )


def _from_bytes(dtype: str, shape: Sequence[int], data: object) -> torch.Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=TORCH_TYPES[dtype], device="cpu")
    return torch.from_dlpack(data).view(TORCH_TYPES[dtype]).view(shape)
