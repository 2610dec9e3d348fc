"""Packs all that tools/gpu-run needs on a bare GPU machine. tools/gpu-kit starts it.

bin/        the programs, for CUDA. Those that link LibTorch load the machine's own
lib/        their other libraries
site/       our wheel, TorchRec, and what those and the tests import
fbgemm/     FBGEMM's CUDA kernels, for the benchmark
rehearsal/  programs and a package whose GPUs are emulated
source/     the configs, tests and scripts
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from tools.packaging.relocating import ENV, ROOT, anonymous, bazel, build_for_cuda, install, install_binary

NAME = "shardwright-gpu-kit"
MOST_BYTES = 55 << 20
# By PyTorch's version, those of FBGEMM and TorchRec that go with it.
COMPANIONS = {"2.11": ("1.6.0", "1.6.1"), "2.13": ("1.8.0", "1.8.0"), "2.14": ("1.9.0", "1.9.2")}

PROGRAMS = {
    "bin": [
        "bench/cuda:gpu_check",
        "cli:shardwright",
        "cli:shardwright-rank",
        "tests/cuda:nccl_test",
        "tests/cuda:on_gpu_test",
        "tests/cuda:torch_gpu_test",
    ],
    "rehearsal/bin": [
        f"tests/cuda/rehearsal:{name}" for name in ("gpu_check", "on_gpu_test", "shardwright", "shardwright-rank")
    ],
    "rehearsal/site/shardwright": ["tests/cuda/rehearsal:_native.abi3.so"],
}
LIBRARIES = [
    "libfmt.so.12",
    "libhwy.so.1",
    "liburing.so.2",
    "libstdc++.so.6",
    "libgcc_s.so.1",
    "libgtest.so.1.*",
    "libgmock*.so.1.*",
]
SOURCES = [
    "LICENSE",
    "NOTICE",
    "bench/cuda/*.py",
    "bench/cuda/*.txt",
    "configs",
    "pyproject.toml",
    "tests/conftest.py",
    "tests/interop/fixtures",
    "tests/python",
    "tools/gpu/*.json",
    "tools/gpu/*.py",
]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-I", "-m", "pip", "--quiet", *arguments], stdout=sys.stderr, check=True)


def add_python_packages(kit: Path, fbgemm: str, torchrec: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pip("wheel", "--config-settings", "cuda=true", "--wheel-dir", scratch, ROOT)
        packages = [*Path(scratch).iterdir(), f"fbgemm-gpu-cpu=={fbgemm}", f"torchrec=={torchrec}"]
        options = ["--root-user-action=ignore", "--no-deps", "--no-compile", "--target", str(kit / "site")]
        pip("install", *options, "-r", ROOT / "tools/gpu/kit-requirements.txt", *map(str, packages))
    shutil.rmtree(kit / "site/bin")  # Its scripts name this machine's Python.
    shutil.rmtree(kit / "site/shardwright/_server")  # No step runs it, and gRPC is large.
    shutil.copytree(kit / "site/shardwright", kit / "rehearsal/site/shardwright")


def add_programs(kit: Path, libtorch: str) -> None:
    """c10d has no stable ABI, and LibTorch is too large to carry. So they are built against the machine's PyTorch."""
    os.environ["SHARDWRIGHT_CUDA_LIBTORCH"] = libtorch
    bazel("build", *(f"//{target}" for targets in PROGRAMS.values() for target in targets))
    for folder, targets in PROGRAMS.items():
        for target in targets:
            install_binary(ROOT / "bazel-bin" / target.replace(":", "/"), kit / folder, [kit / "lib"], "--strip-all")
    for pattern in LIBRARIES:
        for library in (ENV / "lib").glob(pattern):
            install_binary(library, kit / "lib", [kit / "lib"], "--strip-all")


def add_fbgemm(kit: Path, version: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pip("download", "--no-deps", "--dest", scratch, f"fbgemm-gpu=={version}")
        (file,) = Path(scratch).iterdir()
        with zipfile.ZipFile(file) as wheel:
            for name in (ROOT / "bench/cuda/fbgemm_libraries.txt").read_text().split():
                install(Path(wheel.extract(f"fbgemm_gpu/{name}", scratch)), kit / "fbgemm")


def add_sources(kit: Path) -> None:
    for name in output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *SOURCES).splitlines():
        install(ROOT / name, (kit / "source" / name).parent)


def main() -> None:
    parser = argparse.ArgumentParser("tools/gpu-kit", description="Packs all that tools/gpu-run needs.")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--without-fbgemm", action="store_true", help="leave out the benchmark's rival, to pack sooner")
    arguments = parser.parse_args()
    query = "import torch; print(torch.__version__.partition('+')[0], torch.__path__[0])"
    torch, libtorch = output_of(ROOT / "tools/gpu/host-python", "-I", "-c", query).split(" ", 1)
    if (companions := COMPANIONS.get(torch.rpartition(".")[0])) is None:
        sys.exit(f"error: a kit can be made for PyTorch {', '.join(COMPANIONS)}, but not for {torch}")

    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    build_for_cuda()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir=folder) as beside:
        kit = Path(scratch)
        add_python_packages(kit, *companions)
        add_programs(kit, libtorch)
        if not arguments.without_fbgemm:
            add_fbgemm(kit, companions[0])
        add_sources(kit)
        commit = output_of("git", "describe", "--always", "--dirty")
        (kit / "kit.json").write_text(json.dumps({"commit": commit, "torch": torch}))
        print("Compressing the kit", file=sys.stderr)
        archive = Path(beside, f"{NAME}.tar.xz")
        with tarfile.open(archive, "w:xz", preset=9) as tar:
            tar.add(kit, NAME, filter=anonymous)
        size = archive.stat().st_size
        if size > MOST_BYTES:
            sys.exit(f"error: the kit has {size / 2**20:.1f} MiB, but may have {MOST_BYTES >> 20}")
        install(ROOT / "tools/gpu-run", folder, 0o755)
        print(f"{archive.replace(folder / archive.name)} ({size / 2**20:.1f} MiB)")


if __name__ == "__main__":
    main()
