"""Write the tables of the README and of docs/performance.md from docs/results/.

That folder has one file for each CPU. A table lies between two comments, of which the first names
our engine and the rows: `<!-- race fusion: embed rerank -->` and `<!-- end -->`.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from bench.results import OURS, PEERS, RIVALS, Results, RowResult
from bench.table import accuracy, duration, ratio

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
_TABLE = re.compile(r"(<!-- (race|brief) (\S+): (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def ours_in(row: RowResult) -> str:
    """The engine that the row was raced for. Float32 runs beside the others, for comparison."""
    return max((name for name in row.engines if name in OURS), key=RIVALS.__contains__)


def add(path: Path, new: Results) -> None:
    """A row replaces that of its name and engine. Times within a row stay those of one run."""
    known = Results.load(path).rows if path.exists() else []
    rows = {(row.name, row.mode, ours_in(row)): row for row in (*known, *new.rows)}
    for measured in (each for row in rows.values() for each in row.engines.values()):
        measured.round_medians = []
    Results(new.machine, new.peak_gflops, list(rows.values())).save(path)


def table(results: Results, ours: str, names: Sequence[str], is_brief: bool) -> str:
    found = {row.name: row for row in results.rows if row.mode == "all" and ours_in(row) == ours}
    if not (rows := [found[name] for name in names if name in found]):
        return ""
    extra = "ctranslate2-int8" if ours == "fusion-int8" else "ctranslate2"
    peers = tuple(x for x in (*RIVALS.get(ours, PEERS), extra) if any(x in r.engines for r in rows))
    base = "fusion" if ours in RIVALS else "eager"

    def cells(row: RowResult) -> list[str]:
        statistic = "total" if row.replay else "median"

        def time(engine: str) -> str:
            text = duration(row.time(engine, statistic))
            return text and text + accuracy(row.engines[engine])

        own = row.time(ours, statistic)
        lead = ratio(row.fastest(peers, statistic), own)
        others = [] if is_brief else map(time, peers)
        return [row.name, time(ours), *others, ratio(row.time(base, statistic), own), lead]

    rival = "Our float32" if ours in RIVALS else "Eager"
    header = ["Row", "Ours", *(() if is_brief else peers), f"{rival} ÷ ours", "Fastest peer ÷ ours"]
    columns = [each for each in zip(header, *map(cells, rows), strict=True) if any(each[1:])]
    first, *lines = (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    machine = results.machine
    title = f"{machine['cpu']}, {machine['cores']} cores:"
    return "\n".join([title, "", first, "|---|" + "--:|" * (len(columns) - 1), *lines]) + "\n"


def rewritten(text: str, machines: Sequence[Results]) -> str:
    def tables(match: re.Match[str]) -> str:
        each = (table(x, match[3], match[4].split(), match[2] == "brief") for x in machines)
        return match[1] + "\n".join(filter(None, each)) + match[5]

    return _TABLE.sub(tables, text)


def all_results() -> list[Results]:
    return [Results.load(path) for path in sorted(ROOT.glob("docs/results/*.json"))]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.pages", description=__doc__)
    parser.add_argument("cpu", nargs="?", help="the CPU's name, such as 'AMD Zen 5'")
    parser.add_argument("races", nargs="*", type=Path, help="JSON files of races on it, to add")
    options = parser.parse_args(arguments)
    for race in map(Results.load, options.races):
        race.machine["cpu"] = options.cpu
        add(
            ROOT / f"docs/results/{'-'.join(re.findall(r'[a-z0-9]+', options.cpu.lower()))}.json",
            race,
        )
    for page in PAGES:
        page.write_text(
            rewritten(page.read_text(encoding="utf-8"), all_results()), encoding="utf-8"
        )


if __name__ == "__main__":
    main()
