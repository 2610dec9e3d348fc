"""Loads all of a checkpoint but its tables."""

import torch

from shardwright._calls import entry_point
from shardwright._config import Path, as_path
from shardwright._torch.layers import Layers
from shardwright._torch.safetensors_files import open_safetensors
from shardwright._torch.stored_layers import StoredLayers


@entry_point
def load_dense_layers(model: torch.nn.Module, checkpoint: Path) -> None:
    """Loads every entry of the model's state_dict that is not part of a table, and verifies their checksums.

    Layers that PyTorch has quantized are loaded too. A weight that is tied to a sharded table is left to follow that
    table. If the checkpoint lacks an entry, nothing is loaded. To change a model that is serving, use `reload`.

    Args:
        model: A model, sharded or not. Layers on the meta device get their tensors on the CPU.
        checkpoint: A safetensors file or index, as from `export` or `convert`.
    """
    stored = StoredLayers.of_file(open_safetensors(as_path(checkpoint, "the checkpoint")))
    layers = Layers.of(model)
    layers.write(layers.to_load(stored, "load"))
