"""Lays Bazel's ordinary outputs out as an installed package, and packs that. tools/package starts it."""

import argparse
import os
import platform
import re
import runpy
import shutil
import subprocess
import tarfile
import tempfile
import tomllib
from pathlib import Path

from tools.packaging.relocating import ENV, ROOT, anonymous, bazel, build_for_cuda, install, install_binary
from tools.packaging.server_program import install_server

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
CUDA = Path(os.environ["SHARDWRIGHT_CUDA"])
PUBLIC_HEADERS = {Path(name) for name in runpy.run_path(str(ROOT / "tools/public_headers.bzl"))["PUBLIC_HEADERS"]}

CORE = 'kind(cc_library, filter("^//", deps(//inference + //planner/report + //comm/threads)))'
LIBRARIES = {
    "shardwright": CORE,
    "shardwright_torch": f'kind(cc_library, filter("^//", deps(//inference/torch + //comm/c10d))) except {CORE}',
}
PROGRAMS = ["cli/shardwright", "cli/shardwright-rank"]
# The second folder is only linked by a compiler whose own libstdc++ is too old.
SHARED_LIBRARIES = {
    "lib/shardwright": ["libfmt.so.12", "libhwy.so.1", "liburing.so.2"],
    "lib/shardwright/gcc": ["libstdc++.so.6", "libgcc_s.so.1"],
}


def labels(query: str) -> list[str]:
    return sorted({line.split()[0] for line in bazel("cquery", "--noimplicit_deps", query)})


def files(attribute: str, targets: list[str]) -> list[Path]:
    found = labels(f"labels({attribute}, {' + '.join(targets)})")
    return [Path(label.removeprefix("//").replace(":", "/")) for label in found]


def add_library(name: str, targets: list[str], prefix: Path, extra: list[Path]) -> None:
    """One static library of the targets' objects and those of the `extra` libraries."""
    union = " + ".join(targets)
    parts = [ROOT / file for file in bazel("cquery", "--output=files", union) if file.endswith(".a")] + extra
    (prefix / "lib").mkdir(exist_ok=True)
    script = ["create merged.a", *(f"addlib {index}.a" for index in range(len(parts))), "save", "end"]
    with tempfile.TemporaryDirectory() as scratch:  # `ar` scripts cannot quote a path.
        for index, part in enumerate(parts):
            Path(scratch, f"{index}.a").symlink_to(part)
        ar = ENV / "bin/x86_64-conda-linux-gnu-ar"
        subprocess.run([ar, "-MD"], input="\n".join(script), text=True, cwd=scratch, check=True)
        shutil.copyfile(Path(scratch, "merged.a"), prefix / f"lib/lib{name}.a")


def add_headers(headers: set[Path], folder: Path) -> None:
    for header in headers:
        install(ROOT / header, folder / "shardwright" / header.parent)


def included_by(sources: list[Path]) -> set[Path]:
    """The project's headers that the sources include, at any depth."""
    found: set[Path] = set()
    pending = list(sources)
    while pending:
        names = re.findall(r'^#include "shardwright/(.+)"', (ROOT / pending.pop()).read_text(), re.MULTILINE)
        new = set(map(Path, names)) - found
        found |= new
        pending += new
    return found


def add_runtime(prefix: Path) -> None:
    for folder, names in SHARED_LIBRARIES.items():
        for name in names:
            install_binary(ENV / "lib" / name, prefix / folder, [prefix / folder])
    for program in PROGRAMS:
        install_binary(ROOT / "bazel-bin" / program, prefix / "bin", [prefix / folder for folder in SHARED_LIBRARIES])
    install_server(prefix / "bin", prefix / "lib/shardwright/server")
    shutil.copytree(ENV / "include/fmt", prefix / "include/shardwright/third_party/fmt")


def add_torch_sources(targets: list[str], prefix: Path) -> None:
    """For any other LibTorch. A file that needs one for CUDA has a twin, no_<name>, for one without."""
    folder = prefix / "share/shardwright/torch"
    sources = files("srcs", targets)
    add_headers(included_by(sources) - PUBLIC_HEADERS, folder / "include")
    shutil.copytree(ROOT / "third_party/gloo/gloo", folder / "include/gloo")
    for source in sources:
        if (twin := ROOT / source.with_name("no_" + source.name)).exists():
            install(twin, folder / "cpu")
        install(ROOT / source, folder / ("cpu" if source.name.startswith("no_") else "cuda" if twin.exists() else ""))


def add_cmake_config(prefix: Path, has_cuda: bool) -> None:
    torch = re.search(r"^libtorch=(\d+\.\d+)", (ROOT / "tools/packages.txt").read_text(), re.MULTILINE)
    gcc = re.search(r"^gxx_linux-64=(\d+)", (ROOT / "tools/packages.txt").read_text(), re.MULTILINE)
    assert torch and gcc
    values = {"VERSION": VERSION, "TORCH_VERSION": torch[1], "GCC_VERSION": gcc[1], "HAS_CUDA": str(has_cuda).upper()}
    for template in (ROOT / "tools/packaging").glob("*.cmake"):
        file = install(template, prefix / "lib/cmake/shardwright")
        file.write_text(re.sub(r"@(\w+)@", lambda match: values[match[1]], file.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser("tools/package", description="Builds the relocatable C++ archive.")
    parser.add_argument("folder", type=Path, nargs="?", default=ROOT / "dist", metavar="FOLDER")
    parser.add_argument("--cuda", action="store_true", help="with the CUDA kernels and NCCL")
    arguments = parser.parse_args()
    if arguments.cuda:
        build_for_cuda()
    has_cuda = bool(labels('filter(":cuda_gpu", deps(//inference))'))  # user.bazelrc may ask for it too.
    archive_name = f"shardwright-{VERSION}-linux-{platform.machine()}{'-cuda' if has_cuda else ''}"
    extra = {"shardwright": [CUDA / "targets/x86_64-linux/lib/libcudart_static.a"]} if has_cuda else {}
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    targets = {name: labels(query) for name, query in LIBRARIES.items()}
    programs = ["//" + ":".join(program.rsplit("/", 1)) for program in PROGRAMS]
    bazel("build", *programs, *(label for group in targets.values() for label in group))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        prefix = Path(scratch, archive_name)
        for file in ("LICENSE", "NOTICE"):
            install(ROOT / file, prefix / "share/shardwright")
        shutil.copytree(
            ROOT / "examples", prefix / "share/shardwright/examples", ignore=shutil.ignore_patterns(".*", "BUILD")
        )
        for name, group in targets.items():
            add_library(name, group, prefix, extra.get(name, []))
        add_headers(PUBLIC_HEADERS, prefix / "include")
        add_torch_sources(targets["shardwright_torch"], prefix)
        add_runtime(prefix)
        add_cmake_config(prefix, has_cuda)
        archive = Path(scratch, f"{archive_name}.tar.gz")
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
            tar.add(prefix, archive_name, filter=anonymous)
        print(archive.replace(folder / archive.name))


if __name__ == "__main__":
    main()
