"""Times Shardwright beside its rivals, and prints Markdown: tools/torchrec-python rival -m bench.lookup.run

Fails if outputs differ, or if Shardwright takes more memory than it promises. docs/performance.md has the method.
"""

import argparse
import os
from pathlib import Path

import torch

from bench.lookup import report
from bench.lookup.chart import draw_chart
from bench.lookup.grid import measure_grid
from bench.lookup.kernels import measure_columns, measure_growth, measure_kernels
from bench.lookup.results import load_rows, save_rows
from bench.lookup.settings import Settings, positive
from bench.lookup.weights import measure_loading, measure_quantizing
from bench.lookup.workload import BATCH_SIZES, ROW_CAPS

PARTS = {
    "grid": (measure_grid, report.report_grid),
    "kernels": (measure_kernels, report.report_kernels),
    "columns": (measure_columns, report.report_columns),
    "growth": (measure_growth, report.report_growth),
    "quantizing": (measure_quantizing, report.report_quantizing),
    "loading": (measure_loading, report.report_loading),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=ROW_CAPS, default=list(ROW_CAPS))
    parser.add_argument("--batch-sizes", nargs="+", type=positive, default=BATCH_SIZES, help="of the grid")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--chart", type=Path, help="draw the grid in this SVG or PNG file")
    parser.add_argument("--again", action="store_true", help="report the last run of each part, and measure nothing")
    parser.add_argument(
        "--scratch",
        type=Path,
        default=Path(os.environ.get("SHARDWRIGHT_CACHE", ".")) / "lookup-grid",
        help="where generated tables and batches are kept, about 12 GB (default: %(default)s)",
    )
    options = parser.parse_args()
    settings = Settings(options.workloads, options.batch_sizes, options.rounds, options.scratch)
    options.scratch.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)
    for part in options.parts:
        measure, describe = PARTS[part]
        file = options.scratch / f"{part}.json"
        if not options.again:
            save_rows(list(measure(settings)), file)
        elif not file.exists():
            parser.error(f"'{part}' has not been measured in {options.scratch}")
        if rows := load_rows(file):
            print(f"## {part.capitalize()}\n\n{describe(rows)}", flush=True)
        if part == "grid" and options.chart:
            draw_chart(rows, options.chart)


if __name__ == "__main__":
    main()
