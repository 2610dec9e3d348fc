"""The benchmark's results as Markdown."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from bench.lookup import grid, kernels, weights
from bench.lookup.contender import BUSY
from bench.lookup.results import Row


def report_grid(rows: list[Row]) -> str:
    medians = [grid.ONE, grid.TWO, grid.PYTHON, grid.RIVAL, grid.RIVAL_HUGE, grid.ROW_WISE, grid.RIVAL_ROW_WISE]
    tails = [name + busy for busy in ("", BUSY) for name in (grid.ONE, grid.TWO, grid.RIVAL)]
    pairs = [
        (grid.RIVAL, grid.ONE),
        (grid.RIVAL_HUGE, grid.ONE),
        (grid.RIVAL, grid.TWO),
        (grid.RIVAL, grid.PYTHON),
        (grid.RIVAL_ROW_WISE, grid.ROW_WISE),
        (grid.TWO, grid.ONE),
        (grid.TWO + BUSY, grid.ONE + BUSY),
    ]
    return "\n".join(
        [
            _ratios((f"{above} / {below}", rows, above, below) for above, below in pairs),
            _table(
                ["Median (µs)", "Batch", *medians, "Peak / allowed (MB)"],
                [
                    [
                        row.workload,
                        str(row.batch_size),
                        *(_number(row.timings[name].median_us) for name in medians),
                        f"{row.facts['peak_mb']:,.0f} / {row.facts['allowed_mb']:,.0f}",
                    ]
                    for row in rows
                ],
            ),
            _table(
                ["p99 (µs)", "Batch", *tails],
                [[row.workload, str(row.batch_size), *(_number(row.timings[n].p99_us) for n in tails)] for row in rows],
            ),
        ]
    )


def report_kernels(rows: list[Row]) -> str:
    typed = {name: [row for row in rows if row.workload.endswith(name)] for name in ("INT8", "INT4", "FP16")}
    lines = [(f"FBGEMM / ours, {name}", own, kernels.FBGEMM, kernels.OURS) for name, own in typed.items()]
    lines.append(("Ours / floor, INT8", typed["INT8"], kernels.OURS, kernels.FLOOR))
    return _ratios(lines) + "\n" + _medians(rows, "µs", 1)


def report_columns(rows: list[Row]) -> str:
    return _ratios([("Column-wise / table-wise", rows, kernels.HALVES, kernels.WHOLE)]) + "\n" + _medians(rows, "µs", 1)


def report_growth(rows: list[Row]) -> str:
    lines = [
        (f"Ten times the {what}", [row for row in rows if row.workload.endswith(what)], kernels.LARGE, kernels.SMALL)
        for what in ("batch", "tables")
    ]
    return _ratios(lines) + "\n" + _medians(rows, "µs", 1)


def report_quantizing(rows: list[Row]) -> str:
    return _ratios([("TorchRec / ours", rows, weights.RIVAL, weights.OURS)]) + "\n" + _medians(rows, "ms", 1000)


def report_loading(rows: list[Row]) -> str:
    lines = [
        ("Loading / copy", rows, weights.OURS, weights.COPY),
        ("Loading on 2 threads / copy", rows, weights.TWO_THREADS, weights.COPY),
    ]
    return _ratios(lines) + "\n" + _medians(rows, "ms", 1000)


def _ratios(lines: Iterable[tuple[str, list[Row], str, str]]) -> str:
    cells = []
    for title, rows, above, below in lines:
        points = [row.ratio(above, below) for row in rows]
        rounds = [statistics.geometric_mean(one) for one in zip(*(r.ratios(above, below) for r in rows), strict=True)]
        cells.append([title, f"**{statistics.geometric_mean(points):.2f}**", _range(rounds), _range(points)])
    return _table(["Ratio of times", "Geometric mean", "Over rounds", "Over points"], cells)


def _medians(rows: list[Row], unit: str, unit_us: float) -> str:
    names = list(rows[0].timings)
    columns: dict[str, Callable[[Row], str]] = {"GB": lambda row: f"{row.facts['gb']:.2f}"} if rows[0].facts else {}
    cells = [
        [
            row.workload,
            *(column(row) for column in columns.values()),
            *(_number(row.timings[name].median_us / unit_us) if name in row.timings else "" for name in names),
        ]
        for row in rows
    ]
    return _table([f"Median ({unit})", *columns, *names], cells)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _number(value: float) -> str:
    return f"{value:,.{1 if value < 100 else 0}f}"


def _range(ratios: list[float]) -> str:
    return f"{min(ratios):.2f} to {max(ratios):.2f}"
