"""What tools/gpu-run checks, in order. What matters most comes first, in case time runs out."""

import os
import shutil
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tools.gpu.checks import Check, Process

EQUAL = r"all \d+ values equal [^;]*"
CRITEO = "configs/criteo_kaggle.json"


@dataclass(frozen=True)
class Host:
    kit: Path
    results: Path
    is_rehearsal: bool
    gpus: int
    libtorch: Path
    libtorch_problem: str  # Why the programs that link LibTorch cannot run here.

    def program(self, name: str, *arguments: str | Path, is_real: bool = False, **environment: str) -> Process:
        """In a rehearsal, the one whose GPUs are emulated."""
        folder = "rehearsal/bin" if self.is_rehearsal and not is_real else "bin"
        return Process([self.kit / folder / name, *arguments], self._with_library_path(environment))

    def python(self, *arguments: str | Path) -> Process:
        folders = ["rehearsal/site"] * self.is_rehearsal + ["site", "source"]
        path = os.pathsep.join(str(self.kit / folder) for folder in folders)
        return Process([sys.executable, "-B", "-m", *arguments], {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"})

    def in_rehearsal(self, *arguments: str) -> tuple[str, ...]:
        return arguments if self.is_rehearsal else ()

    def _with_library_path(self, environment: dict[str, str]) -> dict[str, str]:
        folders = [str(self.libtorch), os.environ.get("LD_LIBRARY_PATH", "")]
        return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders)), **environment}


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: int  # Its share of the run. These are estimates for an H100 with 16 cores.
    checks: Callable[[Host], list[Check]]
    is_parallel: bool = False  # Only where nothing is timed.


def _two_ranks(host: Host, process: Process) -> list[Process]:
    """NCCL refuses two ranks on one GPU only if it takes them for one host. Told otherwise, they use sockets."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    ranks = []
    for rank in map(str, range(2)):
        shared = {"LOCAL_RANK": "0", "NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket"} if host.gpus < 2 else {}
        ranks.append(replace(process, environment={**process.environment, **master, "RANK": rank, **shared}))
    return ranks


def _shares(process: Process, count: int) -> list[Process]:
    share = {"GTEST_TOTAL_SHARDS": str(count)}
    return [
        replace(process, environment={**process.environment, **share, "GTEST_SHARD_INDEX": str(index)})
        for index in range(count)
    ]


def _pytest(host: Host, *arguments: str) -> Process:
    return host.python("pytest", "--quiet", "-rs", "tests/python/test_cuda.py", *arguments)


def _kernels(host: Host) -> list[Check]:
    checks = [Check("Each kernel against a plain loop", [host.program("gpu_check", "test")])]
    if host.is_rehearsal:
        checks.append(Check("The same on a real GPU", [host.program("gpu_check", "test", is_real=True)]))
    return checks


def _main_job(host: Host) -> list[Check]:
    verify = ["verify", CRITEO, "--device", "cuda", *host.in_rehearsal("--max-rows", "2000", "--batch-size", "32")]
    four_ranks = ["--world-size", "4", *(["--gpus", "0"] if host.gpus < 4 else [])]
    spilled = ["verify", "tools/gpu/spill.json", "--device", "cuda", *host.in_rehearsal("--batch-size", "32")]
    two_ranks = ["verify", "tools/gpu/two_ranks.json", "--device", "cuda", "--world-size", "2"]
    over = "Gloo, standing in for NCCL" if host.is_rehearsal else "NCCL"
    return [
        Check("`verify` on four ranks", [host.program("shardwright", *verify, *four_ranks)], summary=EQUAL),
        Check("`verify --spill host`", [host.program("shardwright", *spilled)], summary=EQUAL),
        Check("A TorchRec DLRM through `shard_quant_model`", [_pytest(host, "-k", "dlrm")]),
        Check(
            f"`verify` on two processes, over {over}",
            _two_ranks(host, host.program("shardwright", *two_ranks)),
            host.libtorch_problem,
            summary=EQUAL,
        ),
        Check(
            "The same from the wheel, over NCCL",
            _two_ranks(host, host.python("shardwright", *two_ranks)),
            "PyTorch's NCCL needs a real GPU" if host.is_rehearsal else "",
            summary=EQUAL,
        ),
    ]


def _benchmark(host: Host) -> list[Check]:
    fbgemm = ["--fbgemm", str(host.kit / "fbgemm")] if (host.kit / "fbgemm").exists() else []
    compare = host.python("bench.cuda.compare", *fbgemm, *host.in_rehearsal("--rehearse"))
    calls = host.in_rehearsal("--batch-size", "32", "--warmup", "3", "--iterations", "3") or ("--warmup", "500")
    bench = ["bench", "tools/gpu/spill.json", "--device", "cuda", *calls]
    return [
        Check("`forward` against FBGEMM", [compare], has_table=True),
        Check("The hit rate of `bench --spill host`", [host.program("shardwright", *bench)], summary=r"[\d.]+% hits"),
        Check("Its time", [host.program("shardwright", *bench)], summary="p50 [^,]*"),
        Check(
            "The time of the same tables on the GPU",
            [host.program("shardwright", *bench, "--memory", "1GiB")],
            summary="p50 [^,]*",
        ),
    ]


def _tests(host: Host) -> list[Check]:
    engine = host.program("on_gpu_test", "--gtest_filter=-Cuda/Kernels.*")
    return [
        Check("The engine", _shares(engine, 2)),
        Check("NCCL", _shares(host.program("nccl_test", is_real=True), 4), host.libtorch_problem),
        Check("LibTorch", [host.program("torch_gpu_test", is_real=True)], host.libtorch_problem),
        Check("Python", [_pytest(host, "-k", "not dlrm")]),
    ]


def _sweep(host: Host) -> list[Check]:
    return [Check("Tuning", [host.python("bench.cuda.sweep", *host.in_rehearsal("--rehearse"))], has_table=True)]


def _calibrate(host: Host) -> list[Check]:
    small = host.in_rehearsal("--seconds", "0.01", "--max-rows", "50", "--max-batch-size", "4")
    alone = ["--world-size", "1"] if host.libtorch_problem else []
    output = ["-o", str(host.results / "topology.json")]
    calibrate = host.program("shardwright", "calibrate", "--device", "cuda", "--seconds", "12", *small, *alone, *output)
    return [Check("`calibrate --device cuda`", [calibrate], summary="Lookups: .*")]


def _sanitizer(host: Host) -> list[Check]:
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"]))
    skip = "it needs a real GPU" if host.is_rehearsal else "" if sanitizer else "compute-sanitizer is not installed"
    checks = []
    for tool, tests in [
        ("memcheck", "SameBits.*:Calls.*:*CaseOnGpus*:HostSpill.*"),
        ("racecheck", "SameBits.For*:*CaseOnGpus*"),
    ]:
        # With a small granule each array is an allocation of its own, so that an overrun is seen.
        suite = host.program("on_gpu_test", f"--gtest_filter={tests}", SHARDWRIGHT_GPU_TUNING="granule_bytes=128")
        options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
        process = replace(suite, command=[sanitizer or "", *options, *suite.command])
        checks.append(Check(tool, [process], skip, skip_if_printed="Device not supported"))
    return checks


STAGES = [
    Stage("kernels", 40, _kernels),
    Stage("main", 55, _main_job, is_parallel=True),
    Stage("benchmark", 110, _benchmark),
    Stage("tests", 160, _tests, is_parallel=True),
    Stage("sweep", 85, _sweep),
    Stage("calibrate", 45, _calibrate),
    Stage("sanitizer", 65, _sanitizer, is_parallel=True),
]
