"""Takes Bazel's outputs out of the toolchain, so that they run on another machine."""

import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(os.environ["SHARDWRIGHT_ROOT"])
ENV = Path(os.environ["SHARDWRIGHT_ENV"])


def bazel(command: str, *arguments: str) -> list[str]:
    flags = shlex.split(os.environ.get("SHARDWRIGHT_BAZEL_FLAGS", ""))
    if command != "build":
        flags.append("--ui_event_filters=-info")
    result = subprocess.run([ROOT / "tools/bazel", command, *flags, *arguments], stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        sys.exit(f"error: bazel {command} failed; the cause is above")
    return result.stdout.decode().splitlines()


def build_for_cuda() -> None:
    """From now on."""
    os.environ["SHARDWRIGHT_BAZEL_FLAGS"] = os.environ.get("SHARDWRIGHT_BAZEL_FLAGS", "") + " --config=cuda"


def install(source: Path, folder: Path, mode: int = 0o644) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    target = Path(shutil.copyfile(source, folder / source.name))
    target.chmod(mode)
    return target


def install_binary(source: Path, folder: Path, library_folders: list[Path], strip: str = "--strip-debug") -> Path:
    """A program or a shared library, which will find its libraries in those folders wherever they all are moved."""
    file = install(source, folder, 0o755)
    subprocess.run([ENV / "bin/x86_64-conda-linux-gnu-strip", strip, file], check=True)
    search_path = ":".join(f"$ORIGIN/{os.path.relpath(each, folder)}" for each in library_folders)
    subprocess.run([os.environ["PATCHELF"], "--set-rpath", search_path, file], check=True)
    return file


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
