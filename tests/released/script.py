"""Uses the Python package and the command as release 4dfff6c documents them: script.py FOLDER [--write]"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import shardwright

FOLDER = Path(sys.argv[1])
COMMAND = Path(sys.executable).with_name("shardwright")
BATCH = KeyedJaggedTensor(["user", "history"], torch.tensor([7, 39, 1, 5, 29]), lengths=torch.tensor([1, 1, 3, 0]))


def make_model(phase=0):
    model = torch.nn.Module()
    model.ebc = EmbeddingBagCollection(
        [
            EmbeddingBagConfig(40, 4, "user", feature_names=["user"]),
            EmbeddingBagConfig(30, 4, "movie", feature_names=["history"], pooling=PoolingType.MEAN),
        ]
    )
    for table in model.ebc.embedding_bags.values():
        values = (torch.arange(table.weight.numel()) * 7 + phase) % 23 / 8 - 1
        table.weight.data = values.view_as(table.weight)
    return model


def show(title, values):
    print(title, *(f"{value:.3f}" for value in values.flatten().tolist()))


if "--write" in sys.argv:
    options = {"per_table_weight_dtype": {"movie": torch.quint4x2}, "profile": shardwright.profile([BATCH])}
    shardwright.export(make_model(), FOLDER / "model.safetensors", **options)
    shardwright.export(make_model(), FOLDER / "split.safetensors", split=True, **options)
    (FOLDER / "config.json").write_text(json.dumps(shardwright.describe(make_model(), **options)) + "\n")
    shardwright.plan(FOLDER / "config.json", world_size=3, device_memory_size=256).save(FOLDER / "plan.json")
    shardwright.save_batch(BATCH, FOLDER / "batch.safetensors")

plan = shardwright.check_plan(FOLDER / "config.json", shardwright.Plan.load(FOLDER / "plan.json"))
for name, table in plan.plan["ebc"].items():
    print(name, table.sharding_type, table.ranks)
print(shardwright.profile([FOLDER / "batch.safetensors"]).pooling_factors)

for file in ("model.safetensors", "split.safetensors"):
    model, _ = shardwright.shard_quant_model(make_model(3), checkpoint=FOLDER / file, sharding_plan=plan, threads=1)
    show(file, model.ebc(BATCH).values())
print(shardwright.update_rows(model, "user", [7], torch.tensor([[0.0, 1, 2, 3]])).version)
show("updated", model.ebc(BATCH)["user"])
shardwright.reload(model, make_model(5))
show("reloaded", model.ebc(BATCH)["history"])
stats = shardwright.stats(model)
print(stats.requests, stats.updates, stats.reloads, sorted(model.state_dict()))
show("quantized", shardwright.quantize_inference_model(make_model(), output_dtype=torch.half).ebc(BATCH).values())
try:
    shardwright.plan(FOLDER / "config.json", device_memory_size=10)
except shardwright.NoPlanError as error:
    print(type(error).__name__)

with tempfile.TemporaryDirectory() as scratch:
    files = [FOLDER / "model.safetensors", "--plan", FOLDER / "plan.json", "--input", FOLDER / "batch.safetensors"]
    subprocess.run([COMMAND, "verify", *files], check=True, capture_output=True)
    subprocess.run([COMMAND, "run", *files, "-o", f"{scratch}/out"], check=True, capture_output=True)
    for name, values in sorted(load_file(f"{scratch}/out").items()):
        show(name, values)
