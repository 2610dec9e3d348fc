"""One thread against itself and against bare loops: FBGEMM's kernel, the floor, column shards, and growth."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from bench.lookup.contender import race
from bench.lookup.native import Native, fbgemm_flags, plan_flags
from bench.lookup.results import Row, Timing
from bench.lookup.settings import Settings
from bench.lookup.workload import MODULE_PATH, Point, Workload, make_point, make_workload
from tools.interop.torchrec_model import POOLED, Json, module_config

OURS, FBGEMM, FLOOR = "Shardwright", "FBGEMM", "floor"
WHOLE, HALVES = "table-wise", "column-wise"
SMALL, LARGE = "small", "ten times"
BATCH_SIZE = 512
FLOOR_DISTANCES = [24, 96]
GROWTH_BATCH_SIZE = 100


def measure_kernels(settings: Settings) -> Iterator[Row]:
    for name in settings.workloads:
        workload = make_workload(name, settings.scratch)
        point = make_point(workload, BATCH_SIZE)
        for data_type in ("INT8", "INT4", "FP16"):
            typed = workload
            if data_type != "INT8":
                typed = _variant(workload, [table | {"data_type": data_type} for table in workload.tables])
            floors = {f"prefetch {ids}": ["--floor", ids] for ids in FLOOR_DISTANCES if data_type == "INT8"}
            with ExitStack() as stack:
                flags = {OURS: [], FBGEMM: fbgemm_flags()} | floors
                contenders = {key: stack.enter_context(Native(typed, *own)) for key, own in flags.items()}
                row = race(point, contenders, settings.rounds, unchecked=floors)
            if floors:
                forms = [replace(row.timings.pop(form), form=form) for form in floors]
                row.timings[FLOOR] = min(forms, key=lambda timing: timing.median_us)
            yield replace(row, workload=f"{name}, {data_type}")


def measure_columns(settings: Settings) -> Iterator[Row]:
    """The workloads' tables of dim 128, and the same at dim 256."""
    for name in settings.workloads:
        workload = make_workload(name, settings.scratch)
        wide = [table for table in workload.tables if table["embedding_dim"] == 128]
        for dim in (128, 256) if wide else ():
            variant = _variant(workload, [table | {"embedding_dim": dim} for table in wide])
            with (
                Native(variant, *plan_flags(variant, "table_wise")) as whole,
                Native(variant, *plan_flags(variant, "column_wise")) as halves,
            ):
                row = race(make_point(variant, BATCH_SIZE), {WHOLE: whole, HALVES: halves}, settings.rounds)
            yield replace(row, workload=f"{name}, dim {dim}")


def measure_growth(settings: Settings) -> Iterator[Row]:
    """For ten times the tables, each has a tenth of its rows, so that the larger model is of the grid's size."""
    for name in settings.workloads:
        workload = make_workload(name, settings.scratch)
        yield _grow(
            f"{name}, batch",
            make_point(workload, GROWTH_BATCH_SIZE),
            make_point(workload, 10 * GROWTH_BATCH_SIZE),
            settings.rounds,
        )
        few = [table | {"num_embeddings": -(-table["num_embeddings"] // 10)} for table in workload.tables]
        names = [(table, f"{table['name']}_{copy}") for copy in range(10) for table in few]
        many = [table | {"name": new, "feature_names": [new]} for table, new in names]
        small, large = (make_point(_variant(workload, tables), GROWTH_BATCH_SIZE) for tables in (few, many))
        yield _grow(f"{name}, tables", small, large, settings.rounds)


def _grow(label: str, small: Point, large: Point, rounds: int) -> Row:
    timings = {SMALL: Timing([]), LARGE: Timing([])}
    with Native(small.workload) as first, Native(large.workload) as second:
        for _ in range(rounds):
            for key, point, contender in ((SMALL, small, first), (LARGE, large, second)):
                timings[key].rounds_us.extend(race(point, {key: contender}, 1).timings[key].rounds_us)
    return Row(label, small.batch_size, timings)


def _variant(workload: Workload, tables: list[Json]) -> Workload:
    """The same with other tables, and no weights file."""
    config = {"modules": [module_config(MODULE_PATH, POOLED, *tables)]}
    text = json.dumps(config)
    variant = Workload(workload.name, config, workload.folder / hashlib.sha256(text.encode()).hexdigest()[:12])
    variant.folder.mkdir(exist_ok=True)
    variant.config_file.write_text(text)
    return variant
