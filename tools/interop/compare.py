"""Compares Shardwright's outputs with TorchRec's, within the error that the lookup rules allow."""

import math
from dataclasses import dataclass

import torch

from tools.interop.torchrec_model import Outputs

# Of the sum of |weight| x (|code x scale| + |bias|) over a bag.
RELATIVE_BOUND = 1e-5


@dataclass(frozen=True)
class Difference:
    largest: float
    share_of_bound: float  # The largest over all values. Above 1 is a mismatch.

    @property
    def matches(self) -> bool:
        return self.share_of_bound <= 1


def compare(ours: Outputs, theirs: Outputs, magnitudes: Outputs) -> Difference:
    """`magnitudes` holds the sum above for every value. Names, shapes, types and lengths must be equal."""
    layouts = [{name: (t.shape, t.dtype) for name, t in outputs.items()} for outputs in (ours, theirs)]
    if layouts[0] != layouts[1]:
        return Difference(math.inf, math.inf)
    largest, share = 0.0, 0.0
    for name, expected in theirs.items():
        if expected.numel() == 0:
            continue
        error = (ours[name].double() - expected.double()).abs().nan_to_num(nan=math.inf, posinf=math.inf)
        bound = magnitudes[name].double() * (RELATIVE_BOUND if expected.is_floating_point() else 0)
        largest = max(largest, error.max().item())
        share = max(share, torch.where(error == 0, 0, error / bound).max().item())
    return Difference(largest, share)
