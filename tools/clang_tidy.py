"""Runs clang-tidy on the C++ sources with Bazel's own flags, skipping those that have already passed.

A pass is remembered under a digest of the toolchain, the checks, the flags, the source and every project header
that it reaches. Usage, through tools/lint: clang_tidy.py [PATH...]
"""

import hashlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tools.compile_commands import CACHE, ENV, ROOT, clang_flags, include_root

TIDY = Path(os.environ["SHARDWRIGHT_TIDY"])
PASSED = CACHE / "clang-tidy"
PROJECT_INCLUDE = re.compile(r'^#include "(?:shardwright/)?([^"]+)"', re.MULTILINE)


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


def check(source: str, flags: list[str], includes: Path) -> bool:
    stamp = PASSED / digest(source, flags)
    if stamp.exists():
        return True
    # One instruction set is enough to lint a Highway source, and takes a third of the time.
    command = [str(TIDY / "bin/clang-tidy"), "--quiet", source, "--", *flags, "-DHWY_COMPILE_ONLY_STATIC"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout.replace(f"{includes}/shardwright/", "") or result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    PASSED.mkdir(parents=True, exist_ok=True)
    prefixes = tuple(sys.argv[1:]) or ("",)
    includes = include_root()
    sources = {source: flags for source, flags in clang_flags(includes).items() if source.startswith(prefixes)}
    if not sources:
        sys.exit(f"no C++ source under {' '.join(prefixes)}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda source: check(source, sources[source], includes), sorted(sources)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
