"""The build backend that pip calls. Bazel builds the extension, Hatchling packs it, and auditwheel adds its libraries.

The server is added last, with libraries of its own: gRPC needs a newer libstdc++ than a wheel may expect of its host.

`pip install . -C cuda=true` adds the CUDA kernels. $SHARDWRIGHT_BAZEL_FLAGS go to Bazel.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from auditwheel.wheeltools import InWheel
from hatchling.build import build_sdist
from hatchling.builders.wheel import WheelBuilder

__all__ = ["build_sdist", "build_wheel"]

ROOT = Path(__file__).resolve().parents[2]
# One wheel serves Python 3.12 and later. Python 3.11 needs its own.
HAS_STABLE_ABI = sys.version_info >= (3, 12)


class _Builder(WheelBuilder):  # type: ignore[misc]
    extension: Path

    def get_default_build_data(self) -> dict[str, Any]:
        abi, suffix = ("cp312-abi3", "abi3.so") if HAS_STABLE_ABI else ("cp311-cp311", "so")
        return dict(
            super().get_default_build_data(),
            pure_python=False,
            tag=f"{abi}-linux_{platform.machine()}",
            force_include={str(self.extension): f"shardwright/_native.{suffix}"},
        )

    def set_build_data_defaults(self, build_data: dict[str, Any]) -> None:
        build_data.setdefault("artifacts", [])


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    if sys.platform != "linux" or sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit("error: Shardwright needs Linux, and CPython with its GIL")
    flags = shlex.split(os.environ.get("SHARDWRIGHT_BAZEL_FLAGS", "")) + _flags_for(config_settings or {})
    with tempfile.TemporaryDirectory() as scratch:
        builder = _Builder(str(ROOT))
        builder.extension, server = _build_programs(flags, Path(scratch))
        (packed,) = builder.build(directory=scratch, versions=["standard"])
        repaired = Path(scratch, "repaired")
        subprocess.run(
            [sys.executable, "-m", "auditwheel", "repair", "--only-plat", "-w", repaired, packed], check=True
        )
        (wheel,) = repaired.iterdir()
        with InWheel(wheel, Path(wheel_directory, wheel.name).absolute()) as unpacked:
            shutil.copytree(server, Path(unpacked, "shardwright/_server"))
    return wheel.name


def _flags_for(settings: Mapping[str, Any]) -> list[str]:
    for name, value in settings.items():
        if name != "cuda" or value not in ("true", "false"):
            sys.exit(f"error: {name}={value} is not a build option; there are cuda=true and cuda=false")
    return ["--config=cuda"] if settings.get("cuda") == "true" else []


def _build_programs(flags: list[str], folder: Path) -> tuple[Path, Path]:
    """Returns the extension, and the server's folder."""
    # pip's PYTHONPATH is for this interpreter, not for the toolchain's or for conda's.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if not HAS_STABLE_ABI:
        environment["SHARDWRIGHT_PYTHON"] = os.path.realpath(sys.executable)

    def bazel(*arguments: str) -> int:
        return subprocess.run([ROOT / "tools/bazel", *arguments], env=environment, check=False).returncode

    is_workplace = (ROOT / "bazel-bin").exists()
    try:
        if bazel("build", *flags, "//python/native:_native.so") != 0:
            sys.exit("error: the extension was not built; the cause is above")
        extension = Path(shutil.copyfile(ROOT / "bazel-bin/python/native/_native.so", folder / "_native.so"))
        script = 'source "$0" && shardwright_packaging server_program "$1"'
        subprocess.run(
            ["bash", "-c", script, ROOT / "tools/env.sh", folder / "server"],
            env=environment | {"SHARDWRIGHT_BAZEL_FLAGS": shlex.join(flags)},
            check=True,
        )
        return extension, folder / "server"
    finally:
        # A clone that pip made would leave a server and its outputs behind. The shared cache keeps the objects.
        if not is_workplace and (ROOT / "bazel-bin").exists():
            bazel("clean", "--expunge")
