"""Race this backend against eager PyTorch and its peers, on the same inputs and threads."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from bench import machine, rows
from bench.engines import ENGINES, NO_TELEMETRY
from bench.inputs import IMAGE_FOLDER, SENTENCE_FILE
from bench.race import Settings, race
from bench.results import OURS, Results
from bench.table import MODES, duration, markdown


def words(text: str) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in text.split(",")))


def absolute(text: str) -> Path:
    return Path(text).absolute()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("--list", action="store_true", help="name the sets, rows, engines and modes")
    add("--rows", type=words, default="headline", help="sets, rows or globs (headline)")
    add("--engines", type=words, help="in place of each set's own")
    add("--modes", type=words, default="all", help=f"of {', '.join(MODES)} (all)")
    add("--seconds", type=float, default=1.2, help="timed for each engine and row (1.2)")
    add("--rounds", type=int, default=8, help="turns into which that time is cut (8)")
    add("--jobs", type=int, default=1, help="engines prepared at once; over 1, no ready times")
    add(
        "--data",
        type=absolute,
        help=f"a folder with {SENTENCE_FILE} and {IMAGE_FOLDER}/: real inputs",
    )
    add("--cache", type=absolute, help="keeps exports, compiled code, tuning and logs")
    add("--onednn", type=absolute, help="another libdnnl.so.3, for this backend alone")
    add("--preload", type=absolute, help="a library that --onednn needs, such as libstdc++.so.6")
    add("--baseline", type=absolute, help="a built checkout, to race with each engine of ours")
    add("--out", type=Path, default="build/bench.json", help="the JSON; Markdown goes beside it")
    return parser


def choose_lineup(options: argparse.Namespace) -> dict[str, list[str]]:
    """Check the options, and give each row to race with its engines."""
    for given, known in ((options.engines or [], ENGINES), (options.modes, MODES)):
        if unknown := [word for word in given if word not in known]:
            raise ValueError(f"{unknown[0]!r} is not one of {', '.join(known)}")
    for name in ("seconds", "rounds", "jobs"):
        if not 0 < getattr(options, name) < float("inf"):
            raise ValueError(f"--{name} must be a number above 0")
    sentences = options.data and options.data / SENTENCE_FILE
    package = options.baseline and options.baseline / "fusion_backend/__init__.py"
    for path in (options.onednn, options.preload, sentences, package):
        if path and not path.is_file():
            raise ValueError(f"there is no file {path}")
    lineup = {}
    for name, engines in rows.select(options.rows).items():
        if rows.ROWS[name].replay and not options.data:
            print(f"{name} is left out: it needs --data", file=sys.stderr)
        else:
            engines = options.engines or engines
            twins = [x.replace("fusion", "baseline") for x in engines if x in OURS]
            lineup[name] = [*engines, *(twins if options.baseline else ())]
    if not lineup:
        raise ValueError("no row is left to race")
    return lineup


def print_choices() -> None:
    for name, (members, engines) in rows.SETS.items():
        print(f"{name} ({', '.join(engines)})", *(row.name for row in members), sep="\n  ")
    print("engines", *ENGINES, sep="\n  ")
    print("modes", *(f"{mode}: {meaning}" for mode, meaning in MODES.items()), sep="\n  ")


def main(arguments: list[str] | None = None) -> int:
    """Gives 1 if this backend failed or was wrong on any row."""
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.list:
        print_choices()
        return 0
    try:
        lineup = choose_lineup(options)
        options.out.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    libraries = {"FUSION_ONEDNN_LIBRARY": options.onednn, "LD_PRELOAD": options.preload}
    ours = {variable: str(path) for variable, path in libraries.items() if path}
    results = Results(machine.describe())
    if options.onednn:
        results.machine["onednn_library"] = options.onednn.resolve().name
    with tempfile.TemporaryDirectory() as temporary:
        for mode in options.modes:
            cache = options.cache or Path(temporary, mode)
            settings = Settings(
                mode,
                options.seconds,
                options.rounds,
                options.jobs,
                cache,
                options.data,
                ours,
                options.baseline,
            )
            for row in race(lineup, settings, results):
                results.save(options.out)
                times = (
                    f"{name} {duration(row.time(name, 'median')) or measured.status}"
                    for name, measured in row.engines.items()
                )
                print(f"{row.name}: {', '.join(times)}", file=sys.stderr)

    options.out.with_suffix(".md").write_text(markdown(results), encoding="utf-8")
    print(markdown(results), end="")
    verdicts = [row.engines[name] for row in results.rows for name in OURS if name in row.engines]
    return int(any(measured.status != "ok" for measured in verdicts))


if __name__ == "__main__":
    os.environ.update(NO_TELEMETRY)
    sys.exit(main())
