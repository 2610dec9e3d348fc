"""Our plans against TorchRec's default, on our runtime: tools/torchrec-python rival bench/planner/measured_plans.py

Two processes, each with batches of 512. Prints a Markdown table.
"""

import argparse
import json
import os
import statistics
import tempfile
from importlib.metadata import version
from itertools import cycle, islice, permutations
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias_for_types

from bench.lookup.settings import positive
from bench.lookup.workload import MODULE_PATH, ROW_CAPS, WORLD_SIZE, Workload, make_workload
from bench.planner.timing import Setting, Subject, with_range
from tools.interop.command import Shardwright
from tools.interop.torchrec_model import build_collection

BATCH_SIZE = 512


def write_torchrec_plan(workload: Workload, path: Path) -> Path:
    """What `shard_quant_model` chooses when it is told only the world size and the device."""
    set_propogate_device(True)  # Or sharding onto the CPU looks for a GPU driver.
    model = torch.nn.Module()
    model.add_module(MODULE_PATH, build_collection(workload.config["modules"][0], device="meta"))
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, [EmbeddingBagCollection])
    _, plan = shard_quant_model(
        quantize_inference_model(model), world_size=WORLD_SIZE, compute_device="cpu", sharding_device="cpu"
    )
    path.write_text(json.dumps(plan._serialize()))
    return path


def take_turns(setting: Setting, plans: list[Path], rounds: int) -> list[list[float]]:
    """Milliseconds by plan, then by round. The order changes, so that no plan always follows the same one."""
    times: list[list[float]] = [[] for _ in plans]
    for order in islice(cycle(permutations(range(len(plans)))), rounds):
        for index in order:
            times[index].append(setting.measured_ms(plans[index]))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=positive, default=12)
    parser.add_argument("--topology", type=Path, help="use these constants, and do not calibrate")
    parser.add_argument("--scratch", type=Path, default=Path(os.environ.get("SHARDWRIGHT_CACHE", ".")) / "lookup-grid")
    Shardwright.add_option(parser)
    options = parser.parse_args()
    shardwright = Shardwright.from_options(options)

    print(f"TorchRec {version('torchrec')}. Our time over its plan's: medians and ranges of {options.rounds} rounds.\n")
    print("| Workload | TorchRec's plan (ms) | Ours | Predicted | Ours without replicas | Predicted |\n|" + "---|" * 6)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        topology = options.topology or folder / "topology.json"
        if not options.topology:
            shardwright("calibrate", "-o", topology)
        for name in ROW_CAPS:
            workload = make_workload(name, options.scratch)
            subject = Subject(name, workload.tables, workload.weights_file)
            setting = Setting(shardwright, topology, subject, BATCH_SIZE, processes=True)
            theirs = write_torchrec_plan(workload, folder / "torchrec.json")
            ours = [setting.plan(folder / f"replicas-{allowed}.json", replicas=allowed) for allowed in (True, False)]
            their_ms, *our_ms = take_turns(setting, [theirs, *ours], options.rounds)
            cells = [name, f"{statistics.median(their_ms):.2f}"]
            for plan, times in zip(ours, our_ms, strict=True):
                ratios = [a / b for a, b in zip(times, their_ms, strict=True)]
                cells += [with_range(ratios, ".2f"), f"{setting.predicted_ms(plan) / setting.predicted_ms(theirs):.2f}"]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
