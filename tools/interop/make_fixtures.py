"""Writes tests/interop/fixtures with real TorchRec: tools/torchrec-python oracle tools/interop/make_fixtures.py

Each folder holds:
  config.json                          the model
  float, unsplit, split.safetensors    its checkpoints
  batch.safetensors
  output_<type>.safetensors            what the unsharded quantized model returns, keyed in the float model's order
  regrouped.safetensors                KeyedTensor.regroup's matrices, each named by its outputs with commas between
  plans/, refused_plans/               TorchRec's plans, untouched
"""

import argparse
import json
import random
import shutil
from pathlib import Path

import torch
from torchrec import KeyedTensor

from tools.interop.fixture_models import FIXTURES, Fixture
from tools.interop.fixture_values import edge_rows, random_batch, random_remapping, random_tensor
from tools.interop.torchrec_files import save_batch, save_json, save_tensors
from tools.interop.torchrec_model import Json, Outputs, build_model, float_output_names, list_tables, look_up, quantize
from tools.interop.torchrec_plans import builder_plan, planner_plan

OUTPUT_DTYPES = {"fp32": torch.float, "fp16": torch.half, "bf16": torch.bfloat16}


def random_model(rng: random.Random, fixture: Fixture) -> torch.nn.Module:
    model = build_model(fixture.config, processor_dict=fixture.processor_dict)
    model.dense = torch.nn.Linear(3, 2)
    for name, parameter in model.named_parameters():
        parent = name.split(".")[-2]
        values = (edge_rows if fixture.edge_rows and parent != "dense" else random_tensor)(rng, parameter.shape)
        parameter.data = values.half() if parent in fixture.half_tables else values
    return model


def in_form(model: torch.nn.Module, config: Json, form: str) -> torch.nn.Module:
    return model if form == "float" else quantize(model, config, split=form == "split")


def save_checkpoints(model: torch.nn.Module, config: Json, remappings: dict[str, list[int]], folder: Path) -> None:
    for form in ("float", "unsplit", "split"):
        tensors = in_form(model, config, form).state_dict()
        if form == "split":  # Whoever shards a split model has to drop these.
            tensors = {name: tensor for name, tensor in tensors.items() if ".tbes." not in name}
        for table, remapping in remappings.items():
            (weight,) = (name for name in tensors if name.endswith(f".{table}.weight"))
            if form == "float":  # Like a quantized table, it is to hold only the rows that the map leads to.
                tensors[weight] = tensors[weight][: max(remapping) + 1]
            tensors[weight.removesuffix("weight") + "index_remapping"] = torch.tensor(remapping, dtype=torch.int32)
        save_tensors(tensors, folder / f"{form}.safetensors")


def save_plans(model: torch.nn.Module, config: Json, names: tuple[str, ...], folder: Path) -> None:
    for name in names:
        form, source, sharding_type = name.split("_", 2)
        make_plan = planner_plan if source == "planner" else builder_plan
        folder.mkdir(exist_ok=True)
        save_json(make_plan(in_form(model, config, form), config, sharding_type), folder / f"{name}.json")


def regroup(outputs: Outputs, groups: tuple[tuple[str, ...], ...]) -> Outputs:
    names = sorted({name for group in groups for name in group})
    pooled = KeyedTensor.from_tensor_list(names, [outputs[name] for name in names])
    matrices = KeyedTensor.regroup([pooled], [list(group) for group in groups])
    return {",".join(group): matrix for group, matrix in zip(groups, matrices, strict=True)}


def write_fixture(fixture: Fixture, folder: Path) -> None:
    rng = random.Random(fixture.name)
    config = fixture.config
    model = random_model(rng, fixture)
    batch = random_batch(rng, fixture)
    # A remapped table's one feature has the table's name.
    remappings = {
        table["name"]: random_remapping(rng, table["num_embeddings"], table["num_embeddings_post_pruning"])
        for table in list_tables(config)
        if table["name"] in fixture.remapped_tables
    }

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    save_checkpoints(model, config, remappings, folder)
    save_batch(batch.as_given(fixture.id_dtype), folder / "batch.safetensors", as_offsets=fixture.as_offsets)
    for dtype in fixture.output_dtypes:
        quantized = quantize(model, config, split=False, output_dtype=OUTPUT_DTYPES[dtype])
        outputs = look_up(quantized, config, batch.expanded(remappings))
        save_tensors(outputs, folder / f"output_{dtype}.safetensors", float_output_names(model, config))
        if fixture.groups and dtype == "fp32":
            save_tensors(regroup(outputs, fixture.groups), folder / "regrouped.safetensors")
    save_plans(model, config, fixture.plans, folder / "plans")
    save_plans(model, config, fixture.refused_plans, folder / "refused_plans")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parents[2] / "tests/interop/fixtures")
    output = parser.parse_args().output
    for fixture in FIXTURES:
        write_fixture(fixture, output / fixture.name)
        print(f"wrote {output / fixture.name}")


if __name__ == "__main__":
    main()
