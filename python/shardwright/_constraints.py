"""Puts constraints into a config: TorchRec's ParameterConstraints, or dicts as a config file has them."""

import math
from collections.abc import Mapping
from typing import Any

from shardwright._config import Config, TableIndex, complete, list_tables
from shardwright._errors import InvalidInputError

# Kernels that keep a whole shard in its device's memory, as Shardwright's does.
_RESIDENT_KERNELS = {"quant", "fused", "dense"}
# These ask for what Shardwright cannot do. The fields that are neither here nor read below change nothing in inference.
_UNSUPPORTED = ("cache_params", "device_group", "key_value_params", "output_dtype", "use_virtual_table")


def constrain(config: Config, constraints: Mapping[str, Any]) -> Config:
    """A copy of the completed `config`, in which each given field replaces the table's own."""
    config = complete(config)
    patterns, tables = {}, TableIndex(config)
    for key, value in constraints.items():
        if isinstance(value, Mapping):
            patterns[key] = value
        elif hasattr(value, "sharding_types"):
            for table in tables.find(key, "constraints"):
                _set_traffic(table, value)
            patterns[key] = _placement_rules(key, value)
        else:
            raise InvalidInputError(f"constraints[{key!r}] is {value!r}, but must be a ParameterConstraints or a dict")

    earlier = [table.pop("constraints", {}) for _, table in list_tables(config)]
    config = complete(config | {"constraints": patterns})
    for own, (_, table) in zip(earlier, list_tables(config), strict=True):
        table["constraints"] = own | table.get("constraints", {})
    return config


def _placement_rules(key: str, constraints: Any) -> Config:
    for field in _UNSUPPORTED:
        if getattr(constraints, field, None):
            raise InvalidInputError(f"constraints[{key!r}] sets {field}, which Shardwright does not support")
    kernels = [getattr(kernel, "value", kernel) for kernel in constraints.compute_kernels or ()]
    if kernels and _RESIDENT_KERNELS.isdisjoint(kernels):
        raise InvalidInputError(
            f"constraints[{key!r}] allows only the compute kernels {', '.join(kernels)}, but Shardwright keeps shards "
            "whole in device memory; allow 'quant'"
        )
    types = constraints.sharding_types
    if types and len(types) > 1:  # One that Shardwright lacks is no obstacle while others are allowed.
        types = [name for name in types if getattr(name, "value", name) != "grid_shard"]
    return {"sharding_types": types or None, "min_partition": constraints.min_partition}


def _set_traffic(table: Config, constraints: Any) -> None:
    features = len(table["feature_names"])

    def per_feature(field: str, default: list[float]) -> list[float]:
        values = list(getattr(constraints, field) or default)
        if len(values) not in (1, features):
            raise InvalidInputError(
                f"constraints[{table['name']!r}] has {len(values)} {field}, but the table has {features} features"
            )
        return values * (features // len(values))

    # TorchRec's default, [1.0], cannot be told from a choice, and must not erase what was measured.
    if list(constraints.pooling_factors) != [1.0]:
        table["pooling_factors"] = per_feature("pooling_factors", [1.0])
    pairs = zip(table["pooling_factors"], per_feature("num_poolings", [1.0]), strict=True)
    table["pooling_factors"] = [math.prod(pair) for pair in pairs]
    if constraints.batch_sizes:
        table["batch_sizes"] = per_feature("batch_sizes", [])
