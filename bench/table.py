"""A race's results as Markdown."""

from collections.abc import Callable, Iterable, Sequence

from bench.results import OURS, PEERS, RIVALS, Measurement, Results, RowResult

MODES = {
    "all": "one caller on all threads",
    "one": "one caller on one thread",
    "callers": "a single-threaded caller for each core",
}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def ratio(numerator: float | None, denominator: float | None) -> str:
    return f"{numerator / denominator:.2f}" if numerator and denominator else ""


def grid(title: str, header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """A table with aligned columns, less the empty ones; nothing if all are empty."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    if len(columns) < 2:
        return ""
    padded = []
    for index, (name, *cells) in enumerate(columns):
        width = max(map(len, [name, *cells, "---"]))
        align, rule = (str.rjust, "-" * (width - 1) + ":") if index else (str.ljust, "-" * width)
        padded.append([align(cell, width) for cell in [name, rule, *cells]])
    return "\n".join(
        [f"### {title}\n", *(f"| {' | '.join(r)} |" for r in zip(*padded, strict=True))]
    )


def accuracy(measured: Measurement) -> str:
    if measured.deviation is None:
        return ""
    agreement = "" if measured.agreement is None else f", top-1 {measured.agreement:.1%}"
    return f" (error {measured.deviation:.1%}{agreement})"


def latency(rows: Sequence[RowResult], engines: Sequence[str]) -> str:
    def cell(row: RowResult, engine: str, statistic: str) -> str:
        status = row.engines[engine].status if engine in row.engines else ""
        time = duration(row.time(engine, statistic))
        return time + accuracy(row.engines[engine]) if time else status

    ratios = [("best peer", RIVALS.get(ours, PEERS), ours) for ours in OURS]
    ratios += [("ctranslate2", ("ctranslate2",), "fusion")]
    ratios += [("ctranslate2-int8", ("ctranslate2-int8",), "fusion-int8")]
    ratios += [("eager", ("eager",), ours) for ours in OURS]
    ratios += [("fusion", ("fusion",), ours) for ours in RIVALS]
    ratios += [("baseline", (x.replace("fusion", "baseline"),), x) for x in OURS]
    return grid(
        "Median time of a call",
        ["Row", *engines, *(f"{rival} / {ours}" for rival, _, ours in ratios)],
        [
            [
                label,
                *(cell(row, engine, statistic) for engine in engines),
                *(
                    ratio(row.fastest(rivals, statistic), row.time(ours, statistic))
                    for _, rivals, ours in ratios
                ),
            ]
            for row in rows
            for label, statistic in row.lines()
        ],
    )


def readiness(measured: Measurement) -> str:
    if measured.ready is None:
        return ""
    notes: list[str] = [] if measured.start == "cold" else [measured.start]
    if measured.ready_after_export is not None:
        notes.append(f"{duration(measured.ready_after_export)} after export")
    return duration(measured.ready) + (f" ({', '.join(notes)})" if notes else "")


def details(rows: Sequence[RowResult], engines: Sequence[str], gflops: float | None) -> list[str]:
    by_name = {row.name: row for row in rows}

    def share(row: RowResult, engine: str) -> str:
        measured = row.engines[engine]
        rate = measured.calls_per_second if row.mode == "callers" else 1 / (measured.median or 1)
        return f"{row.flops * rate / (gflops * 1e9):.0%}" if row.flops and rate and gflops else ""

    def growth(row: RowResult, engine: str) -> str:
        tenth = by_name.get(row.tenth or "")
        if tenth is None or tenth.time(engine, "median") is None:
            return ""
        small, large = tenth.engines[engine], row.engines[engine]
        memory = ratio(large.peak_mb, small.peak_mb)
        return f"time {ratio(large.median, small.median)}" + (memory and f", memory {memory}")

    def throughput(row: RowResult, engine: str) -> str:
        return f"{row.engines[engine].calls_per_second:,.1f}" if row.mode == "callers" else ""

    cells: dict[str, Callable[[RowResult, str], str]] = {
        "Calls a second, all callers together": throughput,
        "p99 (number of calls)": lambda row, engine: (
            f"{duration(row.engines[engine].p99)} ({row.engines[engine].calls})"
        ),
        "Time until ready (warm: from a cache; reused: the same model at a new shape)": (
            lambda row, engine: readiness(row.engines[engine])
        ),
        "Peak MB above the torch model's process, while running (and while getting ready)": (
            lambda row, engine: (
                f"{row.engines[engine].peak_mb:.0f} ({row.engines[engine].ready_peak_mb:.0f})"
            )
        ),
        f"Eager's arithmetic over the time taken, as a share of {gflops or 0:.0f} GFLOP/s": share,
        "Calls at new sizes over the same calls made again": lambda row, engine: ratio(
            row.engines[engine].total, row.engines[engine].total_again
        ),
        "Growth for ten times the work": growth,
        "Ops left in torch": lambda row, engine: str(row.engines[engine].torch_ops or ""),
    }
    tables = []
    for title, cell in cells.items():
        lines = [
            [row.name, *(cell(row, name) if row.time(name, "median") else "" for name in engines)]
            for row in rows
        ]
        tables.append(grid(title, ["Row", *engines], [line for line in lines if any(line[1:])]))
    return tables


def markdown(results: Results) -> str:
    machine = results.machine
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [f"{machine['cpu']} ({machine['isa']}), {machine['cores']} cores; {versions}."]
    if library := machine.get("onednn_library"):
        parts.append(f"oneDNN for fusion: {library}.")
    for mode, meaning in MODES.items():
        if rows := [row for row in results.rows if row.mode == mode]:
            engines = list(dict.fromkeys(engine for row in rows for engine in row.engines))
            parts += [f"## With {meaning}", latency(rows, engines)]
            parts += details(rows, engines, results.peak_gflops.get(mode))
            problems = [
                f"- {row.name}, {engine}: {measured.status}: {measured.detail}"
                for row in rows
                for engine, measured in row.engines.items()
                if measured.status != "ok"
            ]
            parts.append("\n".join(problems))
    return "\n\n".join(filter(None, parts)) + "\n"
