"""KeyedJaggedTensors as the engine's batches, which share their memory."""

import tempfile
from collections.abc import Collection, Mapping

import torch
from torch.utils.dlpack import to_dlpack

from shardwright import _native
from shardwright._calls import entry_point, interruptibly
from shardwright._config import Path, as_path
from shardwright._errors import InvalidInputError
from shardwright._torch.safetensors_files import open_safetensors, write_safetensors
from shardwright._torch.torchrec_api import KeyedJaggedTensor

BATCH_TENSORS = ("values", "lengths", "offsets", "weights", "stride_per_key", "inverse_indices")


@entry_point
def save_batch(features: KeyedJaggedTensor | None, path: Path, dense: Mapping[str, torch.Tensor] | None = None) -> None:
    """Writes a batch file, for `shardwright run --input`, `profile`, or `read_batch` in C++.

    Args:
        features: The ids. None for a package of a model that takes only tensors.
        path: The file to write.
        dense: For a package: the model's tensor arguments, by name.
    """
    path = as_path(path, "the file")
    if features is None and dense:
        return write_safetensors(path, dense)
    if not isinstance(features, KeyedJaggedTensor):
        raise InvalidInputError(f"the features are a {type(features).__name__}, but must be a KeyedJaggedTensor")
    batch = native_batch(features, with_weights=True)
    batch.measure()  # Refuses one whose parts disagree.
    if not dense:
        return interruptibly(batch.write, path)
    if clashes := dense.keys() & BATCH_TENSORS:
        raise InvalidInputError(f"dense input {min(clashes)!r} has the name of a part of the features")
    with tempfile.TemporaryDirectory() as scratch:
        interruptibly(batch.write, f"{scratch}/ids")
        ids = open_safetensors(f"{scratch}/ids")
        write_safetensors(path, dense, ids)


def share(tensor: torch.Tensor, on_gpu: bool) -> object:
    """Unless the lookup is on a GPU, a tensor that lies on one is copied to the host."""
    if tensor.is_cpu or (on_gpu and tensor.is_cuda):
        return to_dlpack(tensor)
    if tensor.is_meta:
        raise InvalidInputError("the batch is on the meta device, so it has no ids")
    return to_dlpack(tensor.cpu())


def native_batch(
    features: KeyedJaggedTensor,
    *,
    with_weights: bool = False,
    needed_keys: Collection[str] | None = None,
    on_gpu: bool = False,
) -> _native.Batch:
    def indices(tensor: torch.Tensor) -> object:
        if tensor.dtype.is_floating_point:  # As torch.tensor([]) is. With elements, the engine refuses it.
            tensor = tensor.long() if tensor.numel() == 0 else tensor.detach()
        return share(tensor, on_gpu)

    inverse_indices = None
    if (inverse := features.inverse_indices_or_none()) is not None:
        features, inverse_indices = _align_inverse_indices(features, inverse[0], inverse[1], needed_keys)
    lengths = features.lengths_or_none()
    offsets = features.offsets_or_none() if lengths is None else None
    weights = features.weights_or_none() if with_weights else None
    return _native.Batch(
        features.keys(),
        indices(features.values()),
        None if lengths is None else indices(lengths if lengths.dim() == 1 else lengths.flatten()),
        None if offsets is None else indices(offsets),
        None if weights is None else share(weights.detach().float(), on_gpu),
        features.stride_per_key() if features.variable_stride_per_key() else (),
        None if inverse_indices is None else indices(inverse_indices),
    )


def _align_inverse_indices(
    features: KeyedJaggedTensor, names: list[str], indices: torch.Tensor, needed_keys: Collection[str] | None
) -> tuple[KeyedJaggedTensor, torch.Tensor]:
    """TorchRec names the rows of the indices apart from the keys, and asks only for those that a module reads."""
    keys = features.keys()
    if names == keys:
        return features, indices
    row_of = {name: row for row, name in enumerate(names)}
    for key in keys:
        if key not in row_of and (needed_keys is None or key in needed_keys):
            raise InvalidInputError(f"the batch has inverse indices, but none for key {key!r}")
    kept = [index for index, key in enumerate(keys) if key in row_of]
    if len(kept) < len(keys):
        features = features.permute(kept)
    return features, indices[[row_of[keys[index]] for index in kept]]
