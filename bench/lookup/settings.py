"""What a run of the benchmark was asked for."""

import argparse
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    workloads: list[str]
    batch_sizes: list[int]
    rounds: int
    scratch: Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)
