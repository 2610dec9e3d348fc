"""Writes a live model as a checkpoint."""

from typing import Unpack

import torch

from shardwright._config import Path
from shardwright._describe import Options, describe
from shardwright._torch.collections import find_collections, weights_of
from shardwright._torch.weights import LazyState, WrittenTable, keep_inputs, write_checkpoint


def export(
    model: torch.nn.Module,
    path: Path,
    *,
    split: bool = False,
    max_error: float | None = None,
    **options: Unpack[Options],
) -> list[WrittenTable]:
    """Writes a safetensors checkpoint that holds the quantized tables, the other tensors, and the model's config.

    The command line and the C++ library load it with nothing else, and its tensors are named and laid out as in
    TorchRec's quantized state_dict. Tables are quantized a few rows at a time, and the model is not changed. The file
    appears whole or not at all.

    Args:
        model: A TorchRec model: float, quantized by TorchRec, or sharded by `shard_quant_model` in one process.
        path: The file to write.
        split: Keep scales and biases in tensors of their own, as TorchRec's sharded modules need.
        max_error: Give each float table the smallest type whose relative RMS error is at most this.
        **options: Those of `describe`. The types, traffic, constraints and topology are stored in the config.
    """
    config = describe(model, **options)
    keep_inputs(path, options.get("topology"))
    weights = weights_of(model.state_dict(destination=LazyState()), find_collections(model))
    return write_checkpoint(config, weights, path, split=split, max_error=max_error)
