"""Times a packaged DLRM in C++ beside TorchRec's quantized one: tools/torchrec-python rival -m bench.packaged_dlrm

The model is the reference DLRM for Criteo Kaggle. It prints Markdown, and fails unless the logits agree.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.fx import symbolic_trace
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.models.dlrm import DLRM
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias_for_types

from bench.lookup.package import install_package
from bench.lookup.settings import positive
from bench.lookup.torchrec_rival import require_fast_kernel
from tools.interop.command import ROOT, Shardwright

MOST_ROWS, DENSE_FEATURES, BOTTOM, TOP = 1_000_000, 13, [512, 256, 64, 16], [512, 256, 1]
CALLS = {1: 400, 32: 200, 512: 50}  # By batch size. No batch is used twice in a turn.
WARMUP_CALLS = 10

Inputs = tuple[torch.Tensor, KeyedJaggedTensor]
Forward = Callable[[torch.Tensor, KeyedJaggedTensor], torch.Tensor]


def make_tables() -> list[EmbeddingBagConfig]:
    tables = json.loads((ROOT / "configs/criteo_kaggle.json").read_text())["tables"]
    return [
        EmbeddingBagConfig(
            min(t["num_embeddings"], MOST_ROWS), t["embedding_dim"], t["name"], feature_names=[t["name"]]
        )
        for t in tables
    ]


def make_inputs(tables: list[EmbeddingBagConfig], samples: int) -> Inputs:
    ids = torch.cat([torch.randint(table.num_embeddings, (samples,), dtype=torch.int32) for table in tables])
    features = KeyedJaggedTensor([table.name for table in tables], ids, lengths=torch.ones_like(ids))
    features.offsets()
    return torch.rand(samples, DENSE_FEATURES), features.sync()


def torchrec_forms(model: torch.nn.Module, example: tuple[object, ...]) -> dict[str, Forward]:
    """It takes the model over."""
    set_propogate_device(True)
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, [EmbeddingBagCollection])
    model = quantize_inference_model(model)
    state = model.state_dict()
    eager, _ = shard_quant_model(model, world_size=1, compute_device="cpu", sharding_device="cpu")
    eager.load_state_dict(state, strict=False)
    eager(*example)  # The first call finishes setting the model up.
    with warnings.catch_warnings(action="ignore"):  # About TorchRec's own type annotations.
        script = torch.jit.script(symbolic_trace(eager, leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"]))
    return {"TorchScript": script, "eager": eager}


def median_us(forward: Forward, batches: list[Inputs]) -> float:
    times = []
    for inputs in batches:
        start = time.perf_counter_ns()
        forward(*inputs)
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times[WARMUP_CALLS:]) / 1000


def compare(command: Shardwright, folder: Path, rivals: dict[str, Forward], batches: list[Inputs], rounds: int) -> str:
    files = [folder / f"batch{index}" for index in range(len(batches))]
    for file, (dense, features) in zip(files, batches, strict=True):
        sys.modules["shardwright"].save_batch(features, file, {"dense_features": dense})
    command("run", folder / "dlrm", "--input", files[0], "-o", folder / "output")
    torch.testing.assert_close(
        load_file(folder / "output")["output"], rivals["TorchScript"](*batches[0]), rtol=0, atol=1e-5
    )

    flags = ["--threads", 1, "--json", "--warmup", WARMUP_CALLS, "--iterations", len(batches) - WARMUP_CALLS]
    times: dict[str, list[float]] = {name: [] for name in ("ours", *rivals)}
    for _ in range(rounds):
        report = command("bench", folder / "dlrm", *flags, *(word for file in files for word in ("--input", file)))
        times["ours"].append(json.loads(report)["latency_us"]["p50"])
        for name, forward in rivals.items():
            times[name].append(median_us(forward, batches))
    ratios = [min(theirs) / ours for ours, *theirs in zip(*times.values(), strict=True)]
    medians = " | ".join(f"{statistics.median(each):,.0f}" for each in times.values())
    return f"{medians} | {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    rounds = parser.parse_args().rounds
    os.environ |= {"OMP_NUM_THREADS": "1", "SHARDWRIGHT_LIBTORCH": torch.__path__[0]}
    torch.manual_seed(0)
    torch.set_num_threads(1)
    require_fast_kernel()
    with tempfile.TemporaryDirectory() as scratch:
        folder, tables = Path(scratch), make_tables()
        shardwright, command = install_package(folder), Shardwright.built()
        model = DLRM(EmbeddingBagCollection(tables), DENSE_FEATURES, BOTTOM, TOP).eval()
        shardwright.package(model, make_inputs(tables, 32), folder / "dlrm")
        rivals = torchrec_forms(model, make_inputs(tables, 32))
        print(
            "| Batch | Shardwright (µs) | TorchScript | Eager | Speed-up over the faster (range) |\n" + "|---" * 5 + "|"
        )
        for samples, calls in CALLS.items():
            batches = [make_inputs(tables, samples) for _ in range(WARMUP_CALLS + calls)]
            print(f"| {samples} | {compare(command, folder, rivals, batches, rounds)} |", flush=True)


if __name__ == "__main__":
    main()
