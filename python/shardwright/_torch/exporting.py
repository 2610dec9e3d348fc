"""Writes a live model as a checkpoint."""

from typing import Unpack

import torch

from shardwright._calls import entry_point
from shardwright._config import Path, as_path
from shardwright._describe import Options, describe
from shardwright._torch.model_state import all_weights
from shardwright._torch.survey import Survey
from shardwright._torch.weights import WrittenTable, keep_inputs, write_checkpoint


@entry_point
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
        model: As for `shard_quant_model`, or what that returned in one process.
        path: The file to write.
        split: Keep scales and biases in tensors of their own, as TorchRec's sharded modules need.
        max_error: Give each float table the smallest type whose relative RMS error is at most this.
        **options: Those of `describe`. The types, traffic, constraints and topology are stored in the config.
    """
    path, survey = as_path(path, "the file"), Survey(model, modules=options.get("modules"))
    survey.check_for_file()
    return write_model(survey, path, split, max_error, options)


def write_model(
    survey: Survey, path: Path, split: bool, max_error: float | None, options: Options
) -> list[WrittenTable]:
    config = describe(survey.description(), **options)
    keep_inputs(path, options.get("topology"))
    return write_checkpoint(
        config, all_weights(survey.model, survey.collections), path, split=split, max_error=max_error
    )
