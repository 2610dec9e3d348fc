"""Saves TorchRec's objects as the files that Shardwright reads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torchrec import KeyedJaggedTensor


def save_tensors(tensors: Mapping[str, torch.Tensor], path: Path, keys: list[str] | None = None) -> None:
    """Saves a state_dict, or with `keys` a batch or outputs. INT4 and INT2 weights keep their bytes in `elem`."""
    plain = {
        name: getattr(tensor, "elem", tensor).detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    save_file(plain, path, metadata=None if keys is None else {"keys": json.dumps(keys)})


def save_batch(batch: KeyedJaggedTensor, path: Path, *, as_offsets: bool = False) -> None:
    keys = batch.keys()
    tensors = {"values": batch.values()}
    tensors |= {"offsets": batch.offsets()} if as_offsets else {"lengths": batch.lengths()}
    if batch.weights_or_none() is not None:
        tensors["weights"] = batch.weights()
    if batch.inverse_indices_or_none() is not None:
        names, indices = batch.inverse_indices()
        tensors["stride_per_key"] = torch.tensor(batch.stride_per_key())
        tensors["inverse_indices"] = indices[[names.index(key) for key in keys]]
    save_tensors(tensors, path, keys)


def save_json(value: Any, path: Path) -> None:
    path.write_text(json.dumps(value) + "\n")
