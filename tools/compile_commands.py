"""Writes compile_commands.json, for editors and clangd. tools/compile-commands starts it."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(os.environ["SHARDWRIGHT_ROOT"])
ENV = Path(os.environ["SHARDWRIGHT_ENV"])
CACHE = Path(os.environ["SHARDWRIGHT_CACHE"])


def bazel(*arguments: str) -> str:
    result = subprocess.run([ROOT / "tools/bazel", *arguments], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return result.stdout


def _folder_for(name: str, target: Path) -> Path:
    folder = Path(bazel("info", "output_base").strip(), name)
    folder.mkdir(exist_ok=True)
    if not (folder / "shardwright").is_symlink():
        (folder / "shardwright").symlink_to(target)
    return folder


def include_root() -> Path:
    """A folder in which "shardwright/<package>/<file>.h" names the checkout's file."""
    return _folder_for("include", ROOT)


def generated_root() -> Path:
    """The same for the headers that protoc writes."""
    bazel("build", "//server/protocol:generated")
    return _folder_for("generated", Path(bazel("info", "bazel-bin").strip()))


def clang_flags(includes: Path) -> dict[str, list[str]]:
    """Maps each source to the flags with which Clang parses it as the build does."""
    query = ["--output=jsonproto", "--include_artifacts=false", "mnemonic(CppCompile, //...)"]
    if (Path(os.environ["SHARDWRIGHT_CUDA"]) / ".complete").exists():
        query.append("--config=cuda")  # Adds the sources that need CUDA's headers.
    common = ["-I", str(includes), "-iquote", str(ROOT), f"--gcc-toolchain={ENV}"]
    common.append(f"--sysroot={ENV}/x86_64-conda-linux-gnu/sysroot")
    common += ["-isystem", str(generated_root())]
    sources = {}
    for action in json.loads(bazel("aquery", *query))["actions"]:
        arguments = action["arguments"]
        flags = [flag for flag in arguments if flag.startswith(("-D", "-std="))]
        for flag, value in zip(arguments, arguments[1:], strict=False):
            if flag == "-isystem" and value.startswith("external/"):
                flags += [flag, str(includes.parent / value)]
            elif flag == "-isystem" and value.startswith("third_party/"):
                flags += [flag, value]
        sources[arguments[arguments.index("-c") + 1]] = flags + common
    return {source: flags for source, flags in sources.items() if not source.startswith("bazel-out/")}


def main() -> None:
    commands = [
        {"directory": str(ROOT), "file": source, "arguments": ["clang++", *flags, "-c", source]}
        for source, flags in sorted(clang_flags(include_root()).items())
    ]
    (ROOT / "compile_commands.json").write_text(json.dumps(commands, indent=1))
    print(f"compile_commands.json has {len(commands)} sources.")


if __name__ == "__main__":
    main()
