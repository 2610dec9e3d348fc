"""Contenders in C++, each a process of bench/lookup/worker: our public `forward`, FBGEMM's kernel, and the floor."""

import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import numpy as np

from bench.lookup.workload import MODULE_PATH, WORLD_SIZE, Point, Workload
from tools.interop.command import ROOT


@cache
def build_worker(checkout: Path) -> Path:
    subprocess.run([checkout / "tools/bazel", "build", "//bench/lookup/worker"], check=True)
    return (checkout / "bazel-bin/bench/lookup/worker/worker").resolve()


def plan_flags(workload: Workload, sharding_type: str) -> list[object]:
    """For a plan that shards every table in one way."""
    ranks = list(range(WORLD_SIZE))
    tables = {
        table["name"]: {
            "sharding_type": sharding_type,
            "ranks": [index % WORLD_SIZE] if sharding_type == "table_wise" else ranks,
        }
        for index, table in enumerate(workload.tables)
    }
    file = workload.folder / f"{sharding_type}.json"
    file.write_text(json.dumps({"plan": {MODULE_PATH: tables}}))
    return ["--plan", file]


def fbgemm_flags() -> list[object]:
    """For the very kernel that the installed TorchRec runs."""
    libraries = {"torch": "lib/libtorch.so", "fbgemm_gpu": "fbgemm.so"}
    specs = {package: find_spec(package) for package in libraries}
    return [
        "--fbgemm",
        *(Path(spec.origin).parent / libraries[name] for name, spec in specs.items() if spec and spec.origin),
    ]


class Native:
    """A workload without a weights file gets seeded random tables."""

    def __init__(self, workload: Workload, *flags: object, checkout: Path = ROOT) -> None:
        weights = ["--weights", workload.weights_file] if workload.weights_file.exists() else []
        command = [str(word) for word in (build_worker(checkout), workload.config_file, *weights, *flags)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._batch_size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def begin(self, point: Point) -> str:
        self._ask(f"batches {len(point.batch_files)} {point.batch_files[0].parent}")
        self._batch_size = point.batch_size
        return ""

    def first_output(self) -> np.ndarray:
        with tempfile.NamedTemporaryFile() as file:
            self._ask(f"save {file.name}")
            return np.fromfile(file.name, np.float32).reshape(self._batch_size, -1)

    def take_turn(self) -> list[float]:
        return [int(nanoseconds) / 1000 for nanoseconds in self._ask("turn").split()]

    def peak_memory_bytes(self) -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[0])

    def _ask(self, command: str) -> str:
        assert self._process.stdin is not None and self._process.stdout is not None
        print(command, file=self._process.stdin, flush=True)
        return self._process.stdout.readline() or sys.exit(f"error: a worker ended with code {self._process.wait()}")
