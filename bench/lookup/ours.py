"""Shardwright as a contender, through its `bench` and `run` commands."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load

from bench.lookup.workload import WORLD_SIZE, Point
from tools.interop.command import Shardwright
from tools.interop.torchrec_model import Outputs


@dataclass
class Ours:
    shardwright: Shardwright
    point: Point
    name: str = "Shardwright"
    peak_memory_bytes: int = 0  # Over all turns.

    def first_outputs(self) -> Outputs:
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch) / "output.safetensors"
            self._command("run", "--input", self.point.batch_files[0], "-o", output)
            outputs: Outputs = load(output.read_bytes())
        return outputs

    def take_turn(self) -> float:
        inputs = [word for file in self.point.batch_files for word in ("--input", file)]
        calls = ["--warmup", self.point.warmup_calls, "--iterations", self.point.timed_calls]
        result = json.loads(self._command("bench", "--json", *calls, *inputs))
        self.peak_memory_bytes = max(self.peak_memory_bytes, result["peak_memory_bytes"])
        return float(result["latency_us"]["p50"])

    def _command(self, command: str, *arguments: object) -> str:
        workload = self.point.workload
        model = [workload.config_file, "--weights", workload.weights_file, "--batch-size", self.point.batch_size]
        return self.shardwright(command, *model, "--world-size", WORLD_SIZE, "--threads", 1, *arguments)
