"""What the checks on real data share: training a model, and holding `shardwright run` to TorchRec's answers."""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torchrec import KeyedJaggedTensor

from tools.interop.command import Shardwright
from tools.interop.compare import compare
from tools.interop.torchrec_files import save_batch, save_json, save_tensors
from tools.interop.torchrec_model import Json, Outputs, float_output_names, look_up, quantize
from tools.interop.torchrec_plans import WORLD_SIZE


@dataclass(frozen=True)
class TrainedModel:
    config: Json
    model: torch.nn.Module  # In float.
    batch: KeyedJaggedTensor


def make_repeatable() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)


def train(model: torch.nn.Module, loss_of: Callable[[list[int]], torch.Tensor], samples: int, epochs: int) -> None:
    """`loss_of` gives the model's loss on some of the samples."""
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(epochs):
        losses = []
        for chosen in torch.randperm(samples).split(128):
            loss = loss_of(chosen.tolist())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1}: training loss {sum(losses) / len(losses):.4f}")


def magnitudes(trained: TrainedModel) -> Outputs:
    """Codes are unsigned, so a lookup without the signs of scales, biases and weights gives what the bound needs."""
    model = quantize(trained.model, trained.config, split=True)
    for name, tensor in model.state_dict().items():
        if name.endswith((".weight_qscale", ".weight_qbias")):
            tensor.abs_()
    batch, weights = trained.batch, trained.batch.weights_or_none()
    unsigned = KeyedJaggedTensor(
        batch.keys(), batch.values(), weights if weights is None else weights.abs(), batch.lengths()
    )
    return look_up(model, trained.config, unsigned)


def check_plans(shardwright: Shardwright, trained: TrainedModel, plans: dict[str, Json | None]) -> None:
    """Runs each form of checkpoint under each plan (None: an automatic one). A mismatch fails the script."""
    config = trained.config
    models = {
        "float": trained.model,
        "unsplit": quantize(trained.model, config, split=False),
        "split": quantize(trained.model, config, split=True),
    }
    expected = look_up(models["unsplit"], config, trained.batch)
    expected_order = float_output_names(trained.model, config)
    sums = magnitudes(trained)
    count = sum(expected[name].numel() for name in expected_order)
    peak = max(expected[name].abs().max().item() for name in expected_order)
    print(f"\n{trained.batch.stride()} samples, {len(expected_order)} outputs, {count:,} values of up to {peak:.3g}\n")
    print("| Plan | Checkpoint | Largest difference | Share of the bound | Result |\n|---|---|---|---|---|")

    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config_file, batch, plan_file, output = (folder / name for name in ("config.json", "batch", "plan.json", "out"))
        save_json(config, config_file)
        save_batch(trained.batch, batch)
        for form, model in models.items():
            save_tensors(model.state_dict(), folder / form)
        for name, plan in plans.items():
            save_json(plan, plan_file)
            how = ["--plan", plan_file] if plan else ["--world-size", WORLD_SIZE]
            for form in models:
                output.unlink(missing_ok=True)
                shardwright("run", config_file, "--weights", folder / form, "--input", batch, "-o", output, *how)
                difference = compare(load_file(output), expected, sums)
                with safe_open(output, "pt") as file:
                    in_order = json.loads(file.metadata()["keys"]) == expected_order
                result = "MISMATCH" if not difference.matches else "match" if in_order else "WRONG ORDER"
                failures += result != "match"
                print(f"| {name} | {form} | {difference.largest:.2g} | {difference.share_of_bound:.1%} | {result} |")
    if failures:
        sys.exit(f"error: {failures} runs differ from TorchRec")
