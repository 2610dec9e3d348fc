"""Runs the `shardwright` command."""

import argparse
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Shardwright:
    binary: Path

    @staticmethod
    def add_option(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--binary", type=Path, help="the shardwright command (default: build this checkout's)")

    @staticmethod
    def from_options(options: argparse.Namespace) -> "Shardwright":
        return Shardwright(options.binary.resolve()) if options.binary else Shardwright.built()

    @staticmethod
    def built(checkout: Path = ROOT) -> "Shardwright":
        subprocess.run([checkout / "tools/run", "--help"], check=True, stdout=subprocess.DEVNULL)
        return Shardwright(checkout / "bazel-bin/cli/shardwright")

    def __call__(self, *arguments: object) -> str:
        """Returns its standard output, or ends the script with its error."""
        result = subprocess.run([self.binary, *map(str, arguments)], capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(f"shardwright {arguments[0]} ended with code {result.returncode}:\n{result.stderr}")
        return result.stdout
