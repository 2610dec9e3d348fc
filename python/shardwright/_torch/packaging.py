"""Writes a whole model as a folder that runs without Python. docs/packages.md describes it."""

import contextlib
import copy
import inspect
import json
import os
import pathlib
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Unpack

import torch

from shardwright import _native, _planning
from shardwright._calls import entry_point, interruptibly
from shardwright._config import Path, as_path, list_tables, to_json
from shardwright._describe import Options
from shardwright._errors import InvalidInputError, UnavailableError
from shardwright._torch.batches import BATCH_TENSORS, save_batch
from shardwright._torch.compiling import InstructionSet, check_target, compile_dense, describe_shapes
from shardwright._torch.dense_function import DenseFunction
from shardwright._torch.exporting import write_model
from shardwright._torch.kinds import unwrapped
from shardwright._torch.packaged_model import DENSE, EXAMPLE, MANIFEST, TABLES
from shardwright._torch.ranks import Ranks
from shardwright._torch.serving import shared_engine_of
from shardwright._torch.sharding import shard_quant_model
from shardwright._torch.survey import Survey
from shardwright._torch.torchrec_api import KeyedJaggedTensor
from shardwright._torch.weights import WrittenTable

_FORMAT_VERSION = 1


@entry_point
def package(
    model: torch.nn.Module,
    example_inputs: Any,
    folder: Path,
    *,
    device: Literal["cpu"] = "cpu",
    instruction_set: InstructionSet = "AVX2",
    split: bool = False,
    max_error: float | None = None,
    **options: Unpack[Options],
) -> list[WrittenTable]:
    """Writes the quantized tables, the rest of the model as machine code, and an example to check them with.

    `load`, the command and the C++ library run the folder. It appears whole or not at all, and the model is not
    changed. The package computes what the model does in eval mode.

    Args:
        model: As for `export`. Its forward takes tensors, and at most one KeyedJaggedTensor.
        example_inputs: The arguments of one call, with at least two samples: a tuple, or a dict by name.
        folder: A new or empty folder, or an earlier package to replace.
        device: Where the dense layers will run. The tables may still be served from GPUs.
        instruction_set: What the CPUs that serve it must have: "SSE2", "AVX2" or "AVX3" (AVX-512).
        split, max_error, **options: As for `export`.
    """
    check_target(device, instruction_set)
    survey = Survey(model, modules=options.get("modules"))
    survey.check_for_file(warns_of_hooks=False)
    names, arguments = _bind(unwrapped(model), example_inputs)
    with _new_folder(pathlib.Path(as_path(folder, "the folder"))) as staging:
        tables = write_model(survey, staging / TABLES, split, max_error, options)
        manifest = _write_dense(model, arguments, staging, instruction_set, options)
        checksums = {
            file: interruptibly(_native.package_file_checksum, staging / file) for file in (TABLES, DENSE, EXAMPLE)
        }
        target = {"pytorch_version": str(torch.__version__), "device": device, "instruction_set": instruction_set}
        manifest = {"version": _FORMAT_VERSION, **target, "arguments": names, **manifest, "checksums": checksums}
        interruptibly(_native.write_text, staging / MANIFEST, json.dumps(manifest, indent=1) + "\n")
        if instruction_set in _native.package_instruction_sets():
            _verify(staging)
    return tables


def _verify(folder: pathlib.Path) -> None:
    """On one CPU rank, whatever topology the package is meant for."""
    config = json.loads(interruptibly(_native.read_config, folder / TABLES)) | {"topology": {}}
    for _, table in list_tables(config):
        table.pop("constraints", None)
    plan = to_json(_planning.plan(config).to_dict())
    runtime = _native.Runtime(Ranks(None, None, None).runtime_options(0, "error", defer_errors=False), None)
    engine = interruptibly(_native.Engine.from_file, to_json(config), plan, folder / TABLES, runtime)
    interruptibly(lambda: _native.Package(_native.DenseModel(folder), engine.live()).verify())


def _bind(model: torch.nn.Module, example: Any) -> tuple[list[str], dict[str, Any]]:
    """The names of all the arguments of its forward, and those of the example, on the CPU."""
    signature = inspect.signature(model.forward)
    try:
        if isinstance(example, Mapping):
            arguments = signature.bind(**example).arguments
        else:
            arguments = signature.bind(*(example if isinstance(example, tuple | list) else [example])).arguments
    except TypeError as error:
        raise InvalidInputError(f"example_inputs do not fit forward{signature}: {error}") from None
    keyed = [name for name, value in arguments.items() if isinstance(value, KeyedJaggedTensor)]
    if len(keyed) > 1:
        raise InvalidInputError(f"{keyed[0]!r} and {keyed[1]!r} are both KeyedJaggedTensors, but a package takes one")
    for name, value in arguments.items():
        if value is not None and name not in keyed and not isinstance(value, torch.Tensor):
            raise InvalidInputError(
                f"argument {name!r} is a {type(value).__name__}, but a package takes only named tensors and ids"
            )
        if keyed and name not in keyed and name in BATCH_TENSORS:
            raise InvalidInputError(
                f"argument {name!r} has the name of a part of {keyed[0]!r} in a batch file; rename it"
            )
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    names = [name for name, parameter in signature.parameters.items() if parameter.kind not in variable]
    return names, {name: None if value is None else value.to(torch.device("cpu")) for name, value in arguments.items()}


def _write_dense(
    model: torch.nn.Module,
    arguments: dict[str, Any],
    folder: pathlib.Path,
    instruction_set: InstructionSet,
    options: Options,
) -> dict[str, Any]:
    """Writes the code and the example. Returns their part of the manifest."""
    with warnings.catch_warnings(action="ignore"):  # Writing the tables has given them.
        sharded, _ = shard_quant_model(
            _copy_on_cpu(model).eval(),
            compute_device="cpu",
            checkpoint=folder / TABLES,
            dense_layers="keep",
            modules=options.get("modules"),
            output_dtype=options.get("output_dtype"),
        )
    ties = shared_engine_of(sharded).ties
    function = DenseFunction(unwrapped(sharded), arguments)
    call, looked_up = function.call, function.call.lookup_outputs()
    for name, tensor in looked_up.items():
        if tensor.dim() > 1 and len(tensor) < 2:  # PyTorch takes a size of 0 or 1 for a constant.
            raise InvalidInputError(
                f"in the example {name!r} has {len(tensor)} rows; give one with at least 2 samples and ids"
            )
    taken = {*call.inputs, *(BATCH_TENSORS if function.features else ())}
    if clashes := taken & call.outputs.keys():
        raise InvalidInputError(f"output {min(clashes)!r} has the name of an input; rename one")
    save_batch(arguments.get(function.features or ""), folder / EXAMPLE, call.inputs | call.outputs)

    program = function.export()
    shapes = describe_shapes(program, list(call.inputs), list(looked_up), list(call.outputs))
    return {
        "features": function.features,
        "lookups": [lookup.config for lookup in call.lookups.values()],
        **shapes,
        "output_structure": call.structure,
        "fixed_ties": ties.loose | {table: layers[0].name for table, layers in ties.dense.items()},
        "library": compile_dense(program, folder / DENSE, instruction_set),
    }


def _copy_on_cpu(model: torch.nn.Module) -> torch.nn.Module:
    """It shares the memory of the tensors that are there already."""
    memo: dict[int, Any] = {id(t): t.detach().cpu() for t in model.buffers()}
    memo |= {id(t): torch.nn.Parameter(t.detach().cpu(), t.requires_grad) for t in model.parameters()}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InvalidInputError(f"the model cannot be copied for export: {error}") from error


@contextlib.contextmanager
def _new_folder(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields another folder, which takes that one's place if the block ends well."""
    folder = folder.resolve()
    staging = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.tmp")
    try:
        held = {path.name for path in folder.iterdir()} if folder.exists() else set()
        if others := held - ({MANIFEST, TABLES, DENSE, EXAMPLE} if MANIFEST in held else set()):
            raise InvalidInputError(
                f"{str(folder)!r} has {min(others)!r} in it, which would be lost; name a new folder"
            )
        staging.mkdir(parents=True)
        yield staging
        for path in (staging / DENSE, staging):  # Our own writers have flushed the rest.
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        if held:
            _native.exchange_paths(staging, folder)
        else:
            staging.rename(folder)
    except OSError as error:
        is_the_path = isinstance(error, NotADirectoryError | FileExistsError | PermissionError)
        raise (InvalidInputError if is_the_path else UnavailableError)(
            f"cannot write {str(folder)!r}: {error}"
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
