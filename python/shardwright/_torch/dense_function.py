"""A sharded model as a function of its dense inputs and the outputs of its lookups.

The model is called once for real, which shows what each table is called with. It is then exported with every lookup
replaced by inputs.
"""

import functools
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from shardwright._config import Config
from shardwright._errors import Error, InvalidInputError
from shardwright._torch import torchrec_api as api
from shardwright._torch.id_maps import RawIds
from shardwright._torch.modules import MapsIdsFirst, ShardedEmbeddingCollection
from shardwright._torch.plain_modules import PlainTable, ShardedEmbeddingBag
from shardwright._torch.sharded_module import ShardedCollection, ShardedState

_PLAIN_ARGUMENTS = ("input", "offsets", "per_sample_weights")


@dataclass(frozen=True)
class Lookup:
    config: Config  # As in package.json.
    outputs: dict[str, torch.Tensor]  # In the order in which the engine gives them.


class _IdsLeftOut:
    """In place of a KeyedJaggedTensor. Only tables see its ids."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> NoReturn:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        raise InvalidInputError(
            f"the model reads {self._name}.{attribute}, but in a package only its collections can read that; pass what "
            "the dense layers need as a tensor of its own"
        )

    def __getitem__(self, key: object) -> NoReturn:
        self.__getattr__(f"[{key!r}]")


class DenseFunction(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """It takes the model over, which can then be used for nothing else."""

    def __init__(self, model: torch.nn.Module, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.features = next((n for n, value in arguments.items() if isinstance(value, api.KeyedJaggedTensor)), None)
        # It is apart, because export would take tensors among a module's attributes for constants.
        self.call = call = _Call(dict(arguments), self.features)
        for module in model.modules():
            if isinstance(module, ShardedState):  # Export reads the state_dict.
                module._save_to_state_dict = functools.partial(torch.nn.Module._save_to_state_dict, module)  # type: ignore[method-assign]
            if isinstance(module, ShardedCollection):
                module.forward = functools.partial(call.look_up, module)
        with torch.no_grad():
            call.structure, outputs = _flatten(model(**call.arguments))
        call.outputs = {name: tensor.clone() for name, tensor in outputs.items()}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = (tensor.clone() for tensor in tensors)  # The model may write to them.
        _, outputs = _flatten(self.model(**self.call.replay(given)))
        return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in outputs.values())

    def export(self) -> Any:
        """Each size that the model leaves free is dynamic."""
        inputs, looked_up = self.call.inputs.values(), self.call.lookup_outputs().values()
        shapes = [dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in inputs]
        shapes += [dict.fromkeys(range(max(tensor.dim() - 1, 1)), torch.export.Dim.AUTO) for tensor in looked_up]
        examples = tuple(tensor.contiguous().clone() for tensor in (*inputs, *looked_up))
        try:
            with torch.no_grad():
                return torch.export.export(self, examples, dynamic_shapes=(tuple(shapes),), strict=False)
        except Exception as error:
            cause = error if isinstance(error, Error) else str(error).strip().partition("\n")[0]
            raise InvalidInputError(f"{self._failing_part(error)} cannot be exported: {cause}") from error

    def _failing_part(self, error: Exception) -> str:
        paths = {id(module): path for path, module in self.model.named_modules()}
        holders = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        module = next((each for each in reversed(holders) if id(each) in paths), self.model)
        return (
            f"module {paths[id(module)]!r} (a {type(module).__name__})"
            if module is not self.model
            else "the model's forward"
        )


class _Call:
    """The example's call of the model, and its replay."""

    def __init__(self, arguments: dict[str, Any], features: str | None) -> None:
        self.inputs = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        # Each is an object of its own, by which a lookup's argument is known, and shows whether it was written to.
        with torch.inference_mode(False):
            self.arguments = arguments | {name: tensor.clone() for name, tensor in self.inputs.items()}
        self.lookups: dict[tuple[object, ...], Lookup] = {}
        self.structure = ""
        self.outputs: dict[str, torch.Tensor] = {}
        self._features = features
        self._example_features: Any = arguments.get(features or "")
        self._replayed: dict[tuple[object, ...], list[torch.Tensor]] | None = None

    def lookup_outputs(self) -> dict[str, torch.Tensor]:
        return {name: tensor for lookup in self.lookups.values() for name, tensor in lookup.outputs.items()}

    def replay(self, tensors: Iterator[torch.Tensor]) -> dict[str, Any]:
        """Returns the arguments."""
        self.arguments = self.arguments | {name: next(tensors) for name in self.inputs}
        if self._features is not None:
            self.arguments[self._features] = _IdsLeftOut(self._features)
        self._replayed = {key: [next(tensors) for _ in lookup.outputs] for key, lookup in self.lookups.items()}
        return self.arguments

    def look_up(self, module: Any, *arguments: Any, **keywords: Any) -> Any:
        names = _PLAIN_ARGUMENTS if isinstance(module, PlainTable) else ("features",)
        given = {
            name: value
            for name, value in (dict(zip(names, arguments, strict=False)) | keywords).items()
            if value is not None
        }
        sources = {name: self._source_of(module, name, value) for name, value in given.items()}
        key = (module._path, *sorted(sources.items()))
        if self._replayed is not None:
            return self._as_output(module, [tensor.clone() for tensor in self._replayed[key]])
        result = type(module).forward(module, *arguments, **keywords)
        if key not in self.lookups:
            config = {"module": module._path, "output_dtype": module._shared.output_types[module._path]}
            if isinstance(module, PlainTable):
                config |= sources
            if isinstance(module, ShardedEmbeddingBag):
                config |= {"include_last_offset": module.include_last_offset, "padding_idx": module.padding_idx}
            outputs = _engine_outputs(module, result, f"({sources['input']})" if "input" in sources else "")
            self.lookups[key] = Lookup(config, {name: tensor.clone() for name, tensor in outputs.items()})
        return result

    def _source_of(self, module: Any, argument: str, value: Any) -> str:
        value = value.features if isinstance(value, RawIds) else value
        for name, own in self.arguments.items():
            if own is value and (self._replayed is not None or getattr(value, "_version", 0) == 0):
                return name
        raise InvalidInputError(
            f"the {argument} of {module._path!r} is computed inside the model, but a package looks ids up before its "
            "dense layers run; make it an argument of the model's forward, and pass it on unchanged"
        )

    def _as_output(self, module: Any, tensors: list[torch.Tensor]) -> Any:
        if isinstance(module, PlainTable):
            return tensors[0].to(module.output_dtype())
        if isinstance(module, ShardedEmbeddingCollection):
            features = self._example_features
            dtype = (features.offsets() if features.lengths_or_none() is None else features.lengths()).dtype
            parts = zip(module._names, tensors[::2], tensors[1::2], strict=True)
            output = {name: api.JaggedTensor(values, lengths=lengths.to(dtype)) for name, values, lengths in parts}
        else:
            output = api.KeyedTensor(module._names, module._dims, tensors[0])
        return (output, _IdsLeftOut("the mapped ids")) if isinstance(module, MapsIdsFirst) else output


def _engine_outputs(module: Any, result: Any, suffix: str) -> dict[str, torch.Tensor]:
    if isinstance(module, PlainTable):
        return {module._path + suffix: result.to(ShardedCollection.output_dtype(module))}
    result = result[0] if isinstance(module, MapsIdsFirst) else result
    if not isinstance(module, ShardedEmbeddingCollection):
        return {module._path or "embeddings": result.values()}
    if module.need_indices():
        raise InvalidInputError(f"collection {module._path!r} has need_indices, but a package does not return ids")
    outputs = {}
    for name, jagged in result.items():
        outputs[f"{module._path}/{name}"] = jagged.values()
        outputs[f"{module._path}/{name}.lengths"] = jagged.lengths().flatten().long()
    return outputs


def _flatten(output: Any) -> tuple[str, dict[str, torch.Tensor]]:
    """Its structure, and its tensors by name."""
    if isinstance(output, Mapping):
        structure, named = "dict", dict(output)
    elif isinstance(output, tuple | list):
        structure = "list" if isinstance(output, list) else "tuple"
        named = {f"output_{index}": part for index, part in enumerate(output)}
    else:
        structure, named = "tensor", {"output": output}
    for name, part in named.items() or [("output", output)]:
        if not isinstance(name, str) or not isinstance(part, torch.Tensor):
            raise InvalidInputError(
                f"the model's {name!r} is a {type(part).__name__}, but a package returns a tensor, or a tuple or "
                "a dict of tensors"
            )
    return structure, named
