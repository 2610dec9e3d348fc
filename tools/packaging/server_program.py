"""Builds the server, and copies it with the libraries that it needs. The wheel's backend runs this with a FOLDER."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tools.packaging.relocating import ROOT, bazel, install_binary

TOOLCHAINS = [os.environ[f"SHARDWRIGHT_{name}"] for name in ("ENV", "SERVER", "CUDA")]


def forget_toolchains(library: Path) -> None:
    """OpenSSL and gRPC name the folder in which they were installed, and would read settings from there."""
    content = library.read_bytes()
    for folder in map(os.fsencode, TOOLCHAINS):
        content = content.replace(folder, b"/dev/null".ljust(len(folder), b"/"))
    library.write_bytes(content)


def install_server(folder: Path, library_folder: Path) -> None:
    bazel("build", "//cli:shardwright-serve")
    program = ROOT / "bazel-bin/cli/shardwright-serve"
    listing = subprocess.run(["ldd", program], stdout=subprocess.PIPE, text=True, check=True).stdout
    for library in map(Path, re.findall(r"=> (.+) \(0x", listing)):
        if any(map(library.resolve().is_relative_to, TOOLCHAINS)):
            forget_toolchains(install_binary(library, library_folder, [library_folder], "--strip-all"))
    install_binary(program, folder, [library_folder], "--strip-all")


if __name__ == "__main__":
    install_server(Path(sys.argv[1]), Path(sys.argv[1], "lib"))
