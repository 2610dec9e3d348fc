"""The changes that are made to a program before it is compiled."""

import pytest
import torch

from shardwright._torch.rewriting import copy_fixed_indices_as_slices

TRIANGLE = torch.triu_indices(12, 12, 1)


class Picks(torch.nn.Module):
    def __init__(self, pick, indices):
        super().__init__()
        self.pick = pick
        self.register_buffer("indices", indices.clone(), persistent=False)

    def forward(self, x):
        return self.pick(x, self.indices) * 2


def from_buffer(x, indices):
    return x[:, indices[0], indices[1]]


def after_a_write(x, indices):
    indices[0].zero_()
    return from_buffer(x, indices)


@pytest.mark.parametrize(
    ("pick", "indices", "is_rewritten"),
    [
        (from_buffer, TRIANGLE, True),
        (lambda x, indices: from_buffer(x.transpose(1, 2), indices), TRIANGLE, True),
        (lambda x, _: x[:, torch.tensor([1] * 5 + [0] * 5), torch.tensor([*range(10)])], TRIANGLE, True),
        (from_buffer, TRIANGLE - 12, False),
        (from_buffer, TRIANGLE.flip(0), False),
        (lambda x, indices: x[indices[0] % 2, indices[1]], TRIANGLE, False),
        (lambda x, indices: x[:, :, indices[1]], TRIANGLE, False),
        (after_a_write, TRIANGLE, False),
    ],
)
def test_fixed_indices_become_slices_with_the_same_values(pick, indices, is_rewritten):
    x = torch.arange(3 * 12 * 12.0).view(3, 12, 12)
    program = torch.export.export(Picks(pick, indices), (x,), strict=False)
    copy_fixed_indices_as_slices(program)
    assert any(node.target is torch.ops.aten.index.Tensor for node in program.graph.nodes) != is_rewritten
    assert program.module()(x).equal(Picks(pick, indices)(x))
