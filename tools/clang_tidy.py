"""Runs clang-tidy on the C++ sources with Bazel's own flags, skipping those that have already passed.

A pass is remembered under a digest of the toolchain, the checks, the flags, the source and every project header
that it reaches. Usage, through tools/lint: clang_tidy.py [PATH...]
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(os.environ["SHARDWRIGHT_ROOT"])
ENV = Path(os.environ["SHARDWRIGHT_ENV"])
TIDY = Path(os.environ["SHARDWRIGHT_TIDY"])
PASSED = Path(os.environ["SHARDWRIGHT_CACHE"]) / "clang-tidy"
PROJECT_INCLUDE = re.compile(r'^#include "(?:shardwright/)?([^"]+)"', re.MULTILINE)


def bazel(*arguments: str) -> str:
    result = subprocess.run([ROOT / "tools/bazel", *arguments], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return result.stdout


def compile_flags() -> dict[str, list[str]]:
    """Maps each source to the flags that decide how it parses."""
    query = ["--output=jsonproto", "--include_artifacts=false", "mnemonic(CppCompile, //...)"]
    if (Path(os.environ["SHARDWRIGHT_CUDA"]) / ".complete").exists():
        query.append("--config=cuda")  # Adds the sources that need CUDA's headers.
    graph = json.loads(bazel("aquery", *query))
    external = Path(bazel("info", "output_base").strip())
    sources = {}
    for action in graph["actions"]:
        arguments = action["arguments"]
        flags = [flag for flag in arguments if flag.startswith(("-D", "-std="))]
        for flag, value in zip(arguments, arguments[1:], strict=False):
            if flag == "-isystem" and value.startswith("external/"):
                flags += [flag, str(external / value)]
            elif flag == "-isystem" and value.startswith("third_party/"):
                flags += [flag, value]
        sources[arguments[arguments.index("-c") + 1]] = flags
    return sources


@cache
def direct_includes(path: Path) -> list[Path]:
    return [ROOT / name for name in PROJECT_INCLUDE.findall(path.read_text()) if (ROOT / name).is_file()]


def digest(source: str, flags: list[str]) -> str:
    reached = {ROOT / source}
    pending = [ROOT / source]
    while pending:
        new = set(direct_includes(pending.pop())) - reached
        reached |= new
        pending += new
    configs = [folder / ".clang-tidy" for folder in (ROOT / source).parents if folder.is_relative_to(ROOT)]
    options = [flag for flag in flags if flag.startswith("-")]
    state = hashlib.sha256(repr([ENV.name, TIDY.name, source, options]).encode())
    for path in [*sorted(reached), *filter(Path.is_file, configs)]:
        state.update(path.read_bytes())
    return state.hexdigest()


def check(source: str, flags: list[str], include_root: str) -> bool:
    stamp = PASSED / digest(source, flags)
    if stamp.exists():
        return True
    # One instruction set is enough to lint a Highway source, and takes a third of the time.
    own_flags = ["-I", include_root, "-iquote", str(ROOT), "-DHWY_COMPILE_ONLY_STATIC"]
    own_flags += [f"--gcc-toolchain={ENV}", f"--sysroot={ENV}/x86_64-conda-linux-gnu/sysroot"]
    command = [str(TIDY / "bin/clang-tidy"), "--quiet", source, "--", *flags, *own_flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout.replace(f"{include_root}/shardwright/", "") or result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    PASSED.mkdir(parents=True, exist_ok=True)
    prefixes = tuple(sys.argv[1:]) or ("",)
    sources = {source: flags for source, flags in compile_flags().items() if source.startswith(prefixes)}
    if not sources:
        sys.exit(f"no C++ source under {' '.join(prefixes)}")
    with tempfile.TemporaryDirectory() as include_root, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        (Path(include_root) / "shardwright").symlink_to(ROOT)  # Resolves "shardwright/<package>/<file>.h".
        results = list(pool.map(lambda source: check(source, sources[source], include_root), sorted(sources)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
