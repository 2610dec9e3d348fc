"""The README's chart of the grid."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.lookup import grid
from bench.lookup.results import Row

BARS = {
    grid.RIVAL: ("TorchRec", "#b8bcc4"),
    grid.RIVAL_HUGE: ("TorchRec on huge pages", "#7d838f"),
    grid.ONE: ("Shardwright, 1 thread", "#56a0d8"),
    grid.TWO: ("Shardwright, 2 threads", "#14508c"),
}


def draw_chart(rows: list[Row], file: Path) -> None:
    """A panel for each batch size. Bars are speeds, as multiples of TorchRec's."""
    batch_sizes = sorted({row.batch_size for row in rows})
    figure = Figure(figsize=(1.5 + 3 * len(batch_sizes), 4.4), layout="constrained")
    panels = figure.subplots(1, len(batch_sizes), sharey=True, squeeze=False)[0]
    for panel, batch_size in zip(panels, batch_sizes, strict=True):
        own = [row for row in rows if row.batch_size == batch_size]
        for index, (name, (label, colour)) in enumerate(BARS.items()):
            places = [place + 0.21 * (index - 1.5) for place in range(len(own))]
            bars = panel.barh(places, [row.ratio(grid.RIVAL, name) for row in own], 0.2, color=colour, label=label)
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=7.5)
        panel.set_yticks(range(len(own)), [row.workload for row in own])
        panel.set_title(f"Batch {batch_size}")
        panel.margins(x=0.14)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("INT8 lookup speed over 2 ranks, as a multiple of TorchRec's (higher is better)", fontsize=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(BARS), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
