"""Compiles an exported program with AOTInductor, for the C++ library to run."""

import json
import pathlib
import struct
import zipfile
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch

from shardwright._errors import InvalidInputError, UnavailableError
from shardwright._torch.rewriting import copy_fixed_indices_as_slices, store_weights_by_column
from shardwright._torch.weights import SAFETENSORS_TYPES

InstructionSet: TypeAlias = Literal["SSE2", "AVX2", "AVX3"]

# The compiler's -march, and the bits of a vector. Inductor would otherwise compile for the machine that it runs on.
_TARGETS = {"SSE2": ("x86-64", 1), "AVX2": ("x86-64-v3", 256), "AVX3": ("x86-64-v4", 512)}
_DTYPES = ("BOOL", "U8", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64")
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extra field that follow it.


def check_target(device: object, instruction_set: object) -> None:
    import torch._inductor.config

    if str(device) != "cpu":
        raise InvalidInputError(f"device is {str(device)!r}, but the dense layers of a package run only on the 'cpu'")
    if instruction_set not in tuple(_TARGETS):
        raise InvalidInputError(f"instruction_set is {instruction_set!r}, but must be one of {', '.join(_TARGETS)}")
    if not hasattr(torch._inductor.config.cpp, "march"):
        raise UnavailableError(
            f"PyTorch {torch.__version__} compiles only for this very CPU; package with 2.13 or later"
        )


def describe_shapes(
    program: Any, inputs: Sequence[str], lookup_outputs: Sequence[str], outputs: Sequence[str]
) -> dict[str, Any]:
    """The signatures and ranges of package.json. The program takes `inputs`, and then `lookup_outputs`."""
    nodes = {node.name: node for node in program.graph.nodes}
    signature = program.graph_signature
    taken = [nodes[name].meta["val"] for name in signature.user_inputs]
    given = [nodes[name].meta["val"] for name in signature.user_outputs]
    described = [_signature(*pair) for pair in zip([*inputs, *lookup_outputs, *outputs], taken + given, strict=True)]
    for each in described[: len(taken)]:
        if related := [size for size in each["shape"] if isinstance(size, str) and not size.isidentifier()]:
            raise InvalidInputError(
                f"the model needs a size of {each['name']!r} to be {related[0]}, which a package cannot check"
            )

    # PyTorch compiles as if every size were at least 2. The code also takes 1, and 0 for what is not the batch.
    batch_sizes = {each["shape"][0] for each in described[len(taken) :] if each["shape"]}
    ranges = {
        str(size): {
            "min": int(bounds.lower) if bounds.lower > 2 else int(str(size) in batch_sizes),
            "max": int(bounds.upper) if bounds.upper.is_Integer else None,
        }
        for size, bounds in program.range_constraints.items()
        if size.is_Symbol and any(str(size) in each["shape"] for each in described[: len(taken)])
    }
    return {
        "inputs": described[: len(inputs)],
        "lookup_outputs": described[len(inputs) : len(taken)],
        "outputs": described[len(taken) :],
        "ranges": ranges,
    }


def _signature(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    if (dtype := SAFETENSORS_TYPES.get(tensor.dtype)) not in _DTYPES:
        raise InvalidInputError(f"{name!r} is {tensor.dtype}, which a package cannot take or return")
    sizes = map(str, tensor.shape)
    return {"name": name, "dtype": dtype, "shape": [int(size) if size.isdigit() else size for size in sizes]}


def compile_dense(program: Any, path: pathlib.Path, instruction_set: InstructionSet) -> dict[str, int]:
    """Returns where the shared library lies in the archive."""
    march, vector_bits = _TARGETS[instruction_set]
    settings = {
        "cpp.march": march,
        "cpp.simdlen": vector_bits,
        # Inductor's own probe fails where its test library is not linked with LibTorch, and it then writes scalar code.
        "cpp.vec_isa_ok": True,
        # An index out of bounds in an OpenMP loop would end the process. Matrix products still use LibTorch's threads.
        "cpp.threads": 1,
    }
    store_weights_by_column(program)
    copy_fixed_indices_as_slices(program)
    try:
        with torch.no_grad():
            torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)
    except Exception as error:
        raise InvalidInputError(f"AOTInductor cannot compile the dense layers: {str(error).strip()[:2000]}") from error

    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for entry in archive.infolist():
            if entry.filename.endswith(".wrapper.json"):
                _refuse_dispatched_operators(json.loads(archive.read(entry)))
        (library,) = (entry for entry in archive.infolist() if entry.filename.endswith(".so"))
        if library.compress_type != zipfile.ZIP_STORED:
            raise UnavailableError(f"PyTorch {torch.__version__} compresses its archives, which Shardwright cannot run")
        file.seek(library.header_offset)
        skipped = sum(_ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size)))
        return {"offset": file.tell() + skipped, "bytes": library.file_size}


def _refuse_dispatched_operators(calls: Any) -> None:
    if operators := sorted({call["node"]["target"] for call in calls["nodes"]}):
        raise InvalidInputError(
            f"the dense layers call {', '.join(operators)}, which AOTInductor cannot compile in; use ordinary PyTorch "
            "operators there"
        )
