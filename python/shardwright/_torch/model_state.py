"""A live model's tensors, as a checkpoint holds them."""

import dataclasses
from collections.abc import Sequence

import torch

from shardwright import _native
from shardwright._torch import torchrec_api as api
from shardwright._torch.collections import Collection
from shardwright._torch.id_maps import MAPS
from shardwright._torch.kinds import holder_name
from shardwright._torch.structures import flatten_state
from shardwright._torch.weights import LazyState, Rows, Weights, as_rows, prefix_of

_TABLE_CHILDREN = [
    "embedding_bags",
    "embeddings",
    "tbes",
    "_embedding_bag_collection",
    "feature_processor",
    "_feature_processors",
]
_ROW_ALIGNMENT = 16
_ROW_BITS = {"INT8": (32, 8), "INT4": (32, 4), "INT2": (32, 2), "FP16": (0, 16), "FP32": (0, 32)}  # Header, and value.


@dataclasses.dataclass(frozen=True)
class _RepaddedRows:
    """Stored rows, with more or less padding."""

    rows: Rows
    shape: tuple[int, int]
    dtype: torch.dtype = torch.uint8

    def read(self, begin: int, count: int) -> torch.Tensor:
        return torch.nn.functional.pad(self.rows.read(begin, count), (0, self.shape[1] - self.rows.shape[1]))


def table_tensors(collections: Sequence[Collection]) -> dict[str, Rows]:
    state = LazyState()
    for collection in collections:
        collection.module.state_dict(destination=state, prefix=prefix_of(collection.paths[0]))
        if collection.wrapper is not None:
            getattr(collection.wrapper, MAPS).state_dict(destination=state, prefix=prefix_of(collection.maps_path))
    return _repad(as_rows(_once(state, collections)), collections)


def all_weights(model: torch.nn.Module, collections: Sequence[Collection]) -> Weights:
    tensors, metadata = flatten_state(_once(model.state_dict(destination=LazyState()), collections), "the state_dict")
    return Weights(_repad(tensors, collections), "the state_dict", metadata)


def _bare(name: str) -> str:
    """Some wrappers leave their part out of a state_dict's names."""
    return _native.without_wrappers(name, only_certain=True)


def _once(state: LazyState, collections: Sequence[Collection]) -> LazyState:
    """Each collection's tables once, without the bookkeeping of TorchRec's kernels."""
    unwanted = [f"{prefix_of(_bare(collection.paths[0]))}tbes." for collection in collections]
    unwanted += [
        f"{_bare(alias)}.{child}." for found in collections for alias in found.paths[1:] for child in _TABLE_CHILDREN
    ]
    prefixes = tuple(unwanted)
    repeated = {f"{_bare(alias)}.weight" for found in collections if found.is_plain for alias in found.paths[1:]}
    return LazyState((k, v) for k, v in state.items() if not _bare(k).startswith(prefixes) and _bare(k) not in repeated)


def _repad(tensors: dict[str, Rows], collections: Sequence[Collection]) -> dict[str, Rows]:
    stored = {_bare(name): name for name in tensors}
    for collection in collections:
        module, config = collection.module, collection.config
        is_split = getattr(module, api.SPLITS_SCALE_AND_BIAS, False)
        if is_split or getattr(module, "row_alignment", _ROW_ALIGNMENT) == _ROW_ALIGNMENT:
            continue
        for table in config["tables"]:
            wanted = f"{prefix_of(config['path'])}{holder_name(config['kind'])}.{table['name']}.weight"
            if (name := stored.get(_bare(wanted))) is not None:
                header_bits, value_bits = _ROW_BITS[table["data_type"]]
                units = -(-(header_bits + value_bits * table["embedding_dim"]) // (8 * _ROW_ALIGNMENT))
                tensors[name] = _RepaddedRows(tensors[name], (tensors[name].shape[0], units * _ROW_ALIGNMENT))
    return tensors
