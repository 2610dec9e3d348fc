"""Measures how many ids each feature has in logged traffic, and how often they recur."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwright import _native
from shardwright._calls import entry_point, interruptibly, warn
from shardwright._config import Config, as_path, list_tables
from shardwright._errors import InvalidInputError

_FEWEST_IDS_FOR_SKEW = 1000


@dataclass(frozen=True)
class Profile:
    """Give it as `profile=` to `describe`, `plan`, `export` or `shard_quant_model`, which put it into the config."""

    batch_size: int  # The mean, over the batches that have samples.
    pooling_factors: Mapping[str, float]  # By feature: ids in a bag.
    bags_per_sample: Mapping[str, float]  # By feature: 1, unless samples share bags.
    # By feature: pairs of a number of ids, and how many different ones were among them. They give a table's skew.
    distinct_ids: Mapping[str, Sequence[tuple[int, int]]] = field(default_factory=dict, repr=False, compare=False)


@entry_point
def profile(batches: Iterable[Any]) -> Profile:
    """Reads each batch once, and keeps none.

    A batch is a KeyedJaggedTensor, an object that has one as `sparse_features`, or the path of a batch file.
    """
    if isinstance(batches, str | os.PathLike) or hasattr(batches, "lengths_or_none"):
        batches = [batches]
    ids, bags, samples_with = Counter[str](), Counter[str](), Counter[str]()
    batch_count = sample_count = 0
    counter = _native.IdCounter()
    for batch in map(_read, batches):
        samples, keys = batch.measure()
        counter.add(batch)
        batch_count += samples > 0
        sample_count += samples
        for key, key_bags, key_ids in keys:
            ids[key] += key_ids
            bags[key] += key_bags
            samples_with[key] += samples
    if sample_count == 0:
        raise InvalidInputError("there is nothing to profile: no batch has a sample")
    seen = [key for key in bags if samples_with[key] > 0]
    return Profile(
        batch_size=round(sample_count / batch_count),
        pooling_factors={key: ids[key] / bags[key] for key in seen},
        bags_per_sample={key: bags[key] / samples_with[key] for key in seen},
        distinct_ids=counter.growth(),
    )


def _read(batch: Any) -> _native.Batch:
    if isinstance(batch, str | os.PathLike):
        return interruptibly(_native.Batch.read, as_path(batch, "a batch"))
    features = getattr(batch, "sparse_features", batch)
    if not hasattr(features, "lengths_or_none"):
        raise InvalidInputError(
            f"a batch is a {type(batch).__name__}, but must be a KeyedJaggedTensor, have one as sparse_features, "
            "or be the path of a batch file"
        )
    from shardwright._torch.batches import native_batch

    return native_batch(features)


def apply_profile(config: Config, measured: Profile) -> None:
    """Sets each table's traffic and skew in a completed config, for the batch size that it states."""
    unseen = []
    for _, table in list_tables(config):
        features = table["feature_names"]
        sizes = table.pop("batch_sizes", [config["batch_size"]] * len(features))
        for index, feature in enumerate(features):
            if feature not in measured.pooling_factors:
                unseen.append(feature)
                continue
            table["pooling_factors"][index] = measured.pooling_factors[feature]
            sizes[index] = max(1, round(measured.bags_per_sample[feature] * config["batch_size"]))
        if set(sizes) != {config["batch_size"]}:
            table["batch_sizes"] = sizes
        _apply_skew(table, sizes, measured)
    if unseen:
        names = ", ".join(map(repr, dict.fromkeys(unseen)))
        warn(f"no profiled batch had {names}, so the config's pooling factors stay")


def _apply_skew(table: Config, sizes: Sequence[int], measured: Profile) -> None:
    """Each feature counts as much as it has ids. A few ids say nothing of their skew, and leave the config's."""
    rows = table.get("num_embeddings_post_pruning") or table["num_embeddings"]
    weighted = [
        (_native.fit_zipf_exponent(growth, rows), factor * bags)
        for feature, factor, bags in zip(table["feature_names"], table["pooling_factors"], sizes, strict=True)
        if (growth := measured.distinct_ids.get(feature)) and growth[-1][0] >= _FEWEST_IDS_FOR_SKEW
    ]
    if total := sum(weight for _, weight in weighted):
        table["zipf_exponent"] = round(sum(exponent * weight for exponent, weight in weighted) / total, 3)
