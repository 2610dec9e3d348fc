"""Lays Bazel's ordinary outputs out as an installed package, and packs that. Usage, through tools/package: FOLDER"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(os.environ["SHARDWRIGHT_ROOT"])
ENV = Path(os.environ["SHARDWRIGHT_ENV"])
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
NAME = f"shardwright-{VERSION}-linux-{platform.machine()}"

CORE = 'kind(cc_library, filter("^//", deps(//inference + //planner/report + //comm/threads)))'
LIBRARIES = {
    "shardwright": CORE,
    "shardwright_torch": f'kind(cc_library, filter("^//", deps(//inference/torch + //comm/c10d))) except {CORE}',
}
PROGRAMS = ["cli/shardwright", "cli/shardwright-rank"]
# The second folder is only linked by a compiler whose own libstdc++ is too old.
SHARED_LIBRARIES = {
    "lib/shardwright": ["libfmt.so.12", "libhwy.so.1"],
    "lib/shardwright/gcc": ["libstdc++.so.6", "libgcc_s.so.1"],
}


def bazel(command: str, *arguments: str) -> list[str]:
    flags = shlex.split(os.environ.get("SHARDWRIGHT_BAZEL_FLAGS", ""))
    if command != "build":
        flags.append("--ui_event_filters=-info")
    result = subprocess.run([ROOT / "tools/bazel", command, *flags, *arguments], stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        sys.exit(f"error: bazel {command} failed; the cause is above")
    return result.stdout.decode().splitlines()


def labels(query: str) -> list[str]:
    return sorted({line.split()[0] for line in bazel("cquery", "--noimplicit_deps", query)})


def files(attribute: str, targets: list[str]) -> list[Path]:
    found = labels(f"labels({attribute}, {' + '.join(targets)})")
    return [Path(label.removeprefix("//").replace(":", "/")) for label in found]


def install(source: Path, folder: Path, mode: int = 0o644) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    target = Path(shutil.copyfile(source, folder / source.name))
    target.chmod(mode)
    return target


def add_library(name: str, targets: list[str], prefix: Path) -> None:
    """One static library of the targets' objects, and their headers."""
    union = " + ".join(targets)
    parts = [file for file in bazel("cquery", "--output=files", union) if file.endswith(".a")]
    (prefix / "lib").mkdir(exist_ok=True)
    script = ["create merged.a", *(f"addlib {index}.a" for index in range(len(parts))), "save", "end"]
    with tempfile.TemporaryDirectory() as scratch:  # `ar` scripts cannot quote a path.
        for index, part in enumerate(parts):
            Path(scratch, f"{index}.a").symlink_to(ROOT / part)
        ar = ENV / "bin/x86_64-conda-linux-gnu-ar"
        subprocess.run([ar, "-MD"], input="\n".join(script), text=True, cwd=scratch, check=True)
        shutil.copyfile(Path(scratch, "merged.a"), prefix / f"lib/lib{name}.a")
    for header in files("hdrs", targets):
        install(ROOT / header, prefix / "include/shardwright" / header.parent)


def add_runtime(prefix: Path) -> None:
    def set_search_path(file: Path, *folders: str) -> None:
        subprocess.run([os.environ["PATCHELF"], "--set-rpath", ":".join(folders), file], check=True)

    for folder, names in SHARED_LIBRARIES.items():
        for name in names:
            library = install(ENV / "lib" / name, prefix / folder, 0o755)
            subprocess.run([ENV / "bin/x86_64-conda-linux-gnu-strip", "--strip-debug", library], check=True)
            set_search_path(library, "$ORIGIN")
    for program in PROGRAMS:
        file = install(ROOT / "bazel-bin" / program, prefix / "bin", 0o755)
        set_search_path(file, *(f"$ORIGIN/../{folder}" for folder in SHARED_LIBRARIES))
    shutil.copytree(ENV / "include/fmt", prefix / "include/shardwright/third_party/fmt")


def add_cmake_config(prefix: Path) -> None:
    torch = re.search(r"^libtorch=(\d+\.\d+)", (ROOT / "tools/packages.txt").read_text(), re.MULTILINE)
    gcc = re.search(r"^gxx_linux-64=(\d+)", (ROOT / "tools/packages.txt").read_text(), re.MULTILINE)
    assert torch and gcc
    values = {"VERSION": VERSION, "TORCH_VERSION": torch[1], "GCC_VERSION": gcc[1]}
    for template in (ROOT / "tools/packaging").glob("*.cmake"):
        file = install(template, prefix / "lib/cmake/shardwright")
        file.write_text(re.sub(r"@(\w+)@", lambda match: values[match[1]], file.read_text()))


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    if labels('filter("^@cuda//", deps(//inference))'):
        sys.exit("error: the archive cannot hold the CUDA kernels; leave out --config=cuda")
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    targets = {name: labels(query) for name, query in LIBRARIES.items()}
    programs = ["//" + ":".join(program.rsplit("/", 1)) for program in PROGRAMS]
    bazel("build", *programs, *(label for group in targets.values() for label in group))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        prefix = Path(scratch, NAME)
        for file in ("LICENSE", "NOTICE"):
            install(ROOT / file, prefix / "share/shardwright")
        shutil.copytree(
            ROOT / "examples", prefix / "share/shardwright/examples", ignore=shutil.ignore_patterns(".*", "BUILD")
        )
        for name, group in targets.items():
            add_library(name, group, prefix)
        for source in files("srcs", targets["shardwright_torch"]):  # For any other version of LibTorch.
            install(ROOT / source, prefix / "share/shardwright/torch")
        add_runtime(prefix)
        add_cmake_config(prefix)
        archive = Path(scratch, f"{NAME}.tar.gz")
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
            tar.add(prefix, NAME, filter=anonymous)
        print(archive.replace(folder / archive.name))


if __name__ == "__main__":
    main()
