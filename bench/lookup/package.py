"""This checkout's Python package, built and installed for the run."""

import importlib
import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from tools.interop.command import ROOT, Shardwright


@cache
def install_package(scratch: Path) -> ModuleType:
    target = scratch / "package"
    shutil.rmtree(target, ignore_errors=True)
    pip = [Path(os.environ["SHARDWRIGHT_ENV"]) / "bin/python", "-I", "-m", "pip"]
    subprocess.run(
        [*map(str, pip), "install", "--quiet", "--root-user-action=ignore", "--no-deps", "--target", target, ROOT],
        check=True,
    )
    sys.path.insert(0, str(target))
    return importlib.import_module("shardwright")


def wheel_command(scratch: Path) -> Shardwright:
    """The command of the wheel which `install_package` put there, under this Python."""
    script = scratch / "wheel-command"
    words = shlex.join(["env", f"PYTHONPATH={scratch / 'package'}", sys.executable, "-P", "-m", "shardwright"])
    script.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    script.chmod(0o755)
    return Shardwright(script)


def server_program(scratch: Path) -> Path:
    """That of the wheel which `install_package` put there."""
    return scratch / "package/shardwright/_server/shardwright-serve"
