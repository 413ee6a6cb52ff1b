"""Draw a race's results: each engine's time on each row."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from bench.results import Results
from bench.table import MODES, duration

COLOURS = {
    "fusion": "#e8590c",
    "fusion-tuned": "#a33a00",
    "fusion-compile": "#f59f00",
    "eager": "#ced4da",
    "inductor": "#868e96",
    "torchscript": "#74a9a0",
    "onnxruntime": "#74a2d6",
    "openvino": "#8c83c6",
}
PANELS_ACROSS = 3


def draw(results: Results, mode: str) -> Figure:
    """A panel for each row, as the rows' times lie orders of magnitude apart."""
    panels = [
        (label, times)
        for row in results.rows
        if row.mode == mode
        for label, statistic in row.lines()
        if (times := {name: time for name in row.engines if (time := row.time(name, statistic))})
    ]
    if not panels:
        raise ValueError(f"the results hold no time for the mode {mode!r}")
    across = min(PANELS_ACROSS, len(panels))
    down = -(-len(panels) // across)
    height = 0.5 + 0.22 * max(len(times) for _, times in panels)
    figure = Figure(figsize=(max(6, 3.8 * across), 0.6 + height * down), layout="constrained")
    for index, (label, times) in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, index)
        bars = axes.barh(
            list(times), list(times.values()), color=[COLOURS.get(name, "grey") for name in times]
        )
        axes.bar_label(bars, [duration(time) for time in times.values()], padding=3, fontsize=8)
        axes.set_title(label, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, 1.3 * max(times.values())), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=8)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    machine = results.machine
    figure.suptitle(
        f"Time in float32, shorter is better\n"
        f"{machine['cpu']} ({machine['isa']}), {machine['cores']} cores, {MODES[mode]}",
        fontsize=10,
    )
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON of a race")
    parser.add_argument("picture", type=Path, help="the .svg or .png to write")
    parser.add_argument("--mode", choices=MODES, default="all")
    options = parser.parse_args(arguments)
    try:
        draw(Results.load(options.results), options.mode).savefig(options.picture, dpi=150)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
