"""The models that become tests/interop/fixtures. They are tiny, and differ in whatever could be mixed up."""

from dataclasses import dataclass
from typing import Any

import torch

from tools.interop.torchrec_model import POOLED, POSITION_WEIGHTED, SEQUENCE, Json
from tools.interop.torchrec_model import module_config as module
from tools.interop.torchrec_model import table_config as table

EDGE_ROWS = 48


@dataclass(frozen=True)
class Fixture:
    name: str
    about: str
    modules: list[Json]
    # Each is "<model>_<source>_<sharding type>": the float, split or unsplit model, and TorchRec's builder or planner.
    plans: tuple[str, ...] = (
        "unsplit_builder_table_wise",
        "split_builder_column_wise",
        "split_builder_row_wise",
    )
    refused_plans: tuple[str, ...] = ()

    half_tables: tuple[str, ...] = ()  # Trained in fp16.
    remapped_tables: tuple[str, ...] = ()  # Pruned, with an index_remapping.
    edge_rows: bool = False  # Rows that are hard to quantize, in place of random ones.
    processor_dict: bool = False

    id_dtype: torch.dtype = torch.int64
    as_offsets: bool = False
    shared_bags: tuple[str, ...] = ()  # Keys whose bags are shared by several samples: a variable batch.
    output_dtypes: tuple[str, ...] = ("fp32",)
    groups: tuple[tuple[str, ...], ...] = ()  # For KeyedTensor.regroup.

    @property
    def config(self) -> Json:
        return {"version": 1, "about": self.about, "batch_size": 8, "modules": self.modules}


def _type_tables(prefix: str, rows: int, dims: list[int], **fields: Any) -> list[Json]:
    types = ["INT8", "INT4", "INT2", "FP16", "FP32"]
    return [table(prefix + t.lower(), rows, dim, data_type=t, **fields) for t, dim in zip(types, dims, strict=True)]


FIXTURES = [
    Fixture(
        "pooled",
        "SUM and MEAN interleaved, a table with two features and a feature with two tables.",
        [
            module(
                "ebc",
                POOLED,
                table("user", 11, 32),
                table("movie", 13, 64, ["movie", "history"], pooling="MEAN"),
                table("watched", 13, 48, ["history"], data_type="INT4"),
                table("country", 2, 16, pooling="MEAN"),
            )
        ],
        plans=(
            "unsplit_planner_table_wise",
            "unsplit_planner_row_wise",
            "split_planner_table_wise",
            "split_planner_column_wise",
            "split_planner_row_wise",
            "split_builder_table_wise",
            "split_builder_column_wise",
            "float_builder_data_parallel",
        ),
        refused_plans=("unsplit_builder_column_wise", "unsplit_planner_column_wise"),
    ),
    Fixture(
        "types",
        "A type per table, weighted, from fp32 and fp16 weights.",
        [
            module(
                "ebc",
                POOLED,
                *_type_tables("", 9, [20, 24, 40, 12, 20], is_weighted=True),
                *_type_tables("half_", 7, [8, 8, 8, 8, 8], is_weighted=True, pooling="MEAN"),
            )
        ],
        plans=(
            "unsplit_builder_table_wise",
            "unsplit_builder_row_wise",
            "split_builder_table_wise",
            "split_builder_row_wise",
            "float_builder_column_wise",
        ),
        half_tables=("half_int8", "half_int4", "half_int2", "half_fp16", "half_fp32"),
        id_dtype=torch.int32,
        as_offsets=True,
        output_dtypes=("fp32", "fp16", "bf16"),
    ),
    Fixture(
        "edge_rows",
        "Rows that are hard to quantize: constant, nearly constant, signed zeros, ties, tiny and huge ranges.",
        [module("ebc", POOLED, *_type_tables("", EDGE_ROWS, [24, 24, 24, 24, 24])[:4])],
        plans=("float_builder_column_wise",),
        edge_rows=True,
    ),
    Fixture(
        "sequence",
        "An EmbeddingCollection with every type, and shared tables and features.",
        [
            module(
                "ec",
                SEQUENCE,
                table("item", 12, 16, ["viewed", "bought"]),
                *_type_tables("", 6, [16, 16, 16, 16, 16])[1:],
                table("brand", 12, 16, ["viewed"]),
            )
        ],
        plans=("unsplit_builder_table_wise", "float_builder_column_wise", "unsplit_builder_row_wise"),
        output_dtypes=("fp32", "fp16", "bf16"),
    ),
    Fixture(
        "position_collection",
        "Position weights in a PositionWeightedModuleCollection. One feature has none.",
        [
            module(
                "sparse.positions",
                POSITION_WEIGHTED,
                table("item", 10, 16, ["clicks", "tags"], max_feature_lengths=[6, 0]),
                table("query", 8, 32, max_feature_lengths=[3], data_type="INT4", pooling="MEAN"),
            )
        ],
    ),
    Fixture(
        "position_dict",
        "Position weights in a dict of PositionWeightedModules.",
        [
            module(
                "sparse.positions",
                POSITION_WEIGHTED,
                table("item", 10, 16, ["clicks", "views"], max_feature_lengths=[6, 4]),
                table("query", 8, 16, max_feature_lengths=[3]),
            )
        ],
        processor_dict=True,
    ),
    Fixture(
        "pruned",
        "Pruned tables: two with a map from id to row, and one whose ids are rows already.",
        [
            module(
                "ebc",
                POOLED,
                table("mapped", 20, 16, num_embeddings_post_pruning=9),
                table("mapped_mean", 15, 32, num_embeddings_post_pruning=7, pooling="MEAN", data_type="INT4"),
                table("cut", 14, 16, num_embeddings_post_pruning=6),
            )
        ],
        remapped_tables=("mapped", "mapped_mean"),
    ),
    Fixture(
        "collections",
        "Four collections on one variable batch, and their outputs regrouped.",
        [
            module("tower.plain", POOLED, table("user", 9, 16), table("item", 12, 32, ["item", "history"])),
            module("tower.weighted", POOLED, table("rated", 12, 16, ["history"], is_weighted=True, pooling="MEAN")),
            module("tower.positions", POSITION_WEIGHTED, table("query", 7, 16, max_feature_lengths=[4])),
            module("sequence", SEQUENCE, table("recent", 12, 16, ["history", "item"], data_type="INT4")),
        ],
        shared_bags=("user", "history", "query"),
        groups=(
            ("tower.weighted/history", "tower.plain/user", "tower.positions/query"),
            ("tower.plain/item", "tower.plain/user"),
            ("tower.plain/history",),
        ),
    ),
]
