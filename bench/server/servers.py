"""The two servers, each with the same DLRM."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torchrec import KeyedJaggedTensor

from bench.packaged_dlrm import torchrec_forms
from tools.interop.command import ROOT
from tools.interop.server import Server, wait_for

TOOL = ROOT / "tools/server-tool"
CORES = len(os.sched_getaffinity(0))
TRITON_CONFIG = f"""
backend: "python"
input [
  {{name: "dense_features", data_type: TYPE_FP32, dims: [-1, 13]}},
  {{name: "values", data_type: TYPE_INT64, dims: [-1]}},
  {{name: "lengths", data_type: TYPE_INT64, dims: [-1]}}
]
output [{{name: "output", data_type: TYPE_FP32, dims: [-1, 1]}}]
instance_group [{{kind: KIND_CPU, count: {CORES}}}]
"""


@dataclass(frozen=True)
class Running:
    http: str
    grpc: str
    process: int

    def cpu_seconds(self) -> float:
        """With that of its children, which run Triton's model."""
        ticks = 0
        for file in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = file.read_text().rpartition(")")[2].split()
                if self.process in (int(file.parent.name), int(fields[1])):
                    ticks += int(fields[11]) + int(fields[12])
        return ticks / os.sysconf("SC_CLK_TCK")


class _FromTensors(torch.nn.Module):  # type: ignore[misc]
    """So that the KeyedJaggedTensor is made in TorchScript too."""

    def __init__(self, model: torch.nn.Module, keys: list[str]) -> None:
        super().__init__()
        self.model, self.keys = model, keys

    def forward(self, dense: torch.Tensor, values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return self.model(dense, KeyedJaggedTensor(self.keys, values, lengths=lengths))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def triton(model: torch.nn.Module, dense: torch.Tensor, features: KeyedJaggedTensor, folder: Path) -> Iterator[Running]:
    """It takes the model over."""
    (folder / "dlrm/1").mkdir(parents=True)
    (folder / "dlrm/config.pbtxt").write_text(TRITON_CONFIG)
    shutil.copyfile(Path(__file__).with_name("triton_model.py"), folder / "dlrm/1/model.py")
    forms = torchrec_forms(_FromTensors(model, features.keys()), (dense, features.values(), features.lengths()))
    torch.jit.save(forms["TorchScript"], folder / "dlrm/1/dlrm.pt")
    http, grpc = _free_port(), _free_port()
    flags = [f"--model-repository={folder}", "--allow-metrics=false", "--log-info=false"]
    flags += ["--http-address=127.0.0.1", f"--http-port={http}", "--grpc-address=127.0.0.1", f"--grpc-port={grpc}"]

    def is_ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError("Triton has exited")
        with contextlib.suppress(OSError):
            return bool(urllib.request.urlopen(f"http://127.0.0.1:{http}/v2/models/dlrm/ready"))
        return False

    with subprocess.Popen([TOOL, "tritonserver", *flags], start_new_session=True) as process:
        try:
            wait_for(is_ready, "Triton", 600)
            yield Running(f"127.0.0.1:{http}", f"127.0.0.1:{grpc}", process.pid)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def shardwright_server(command: Path, package: Path) -> Iterator[Running]:
    with Server(command, package, "--threads", 1) as server:
        yield Running(server.http, server.grpc, server.process.pid)
