import argparse
import os
import shutil
import tempfile
from pathlib import Path

from bench.serving import race, soak, texts


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.serving", description="Race or soak the server."
    )
    add, half = parser.add_argument, max(len(os.sched_getaffinity(0)) // 2, 1)
    add("--mlserver", type=Path, help="the mlserver command of an environment with onnxruntime")
    add("--cores", type=int, default=half, help="for each server, and the rest for wrk (half)")
    add("--rounds", type=int, default=5)
    add("--seconds", type=int, default=5, help="of each server's turn in a round")
    add("--soak", type=int, metavar="SECONDS", help="soak for so long, and run no race")
    add("--rate", type=int, default=2000, help="the soak's requests a second")
    add("--texts", type=Path, metavar="TSV", help="race on MiniLM, with these sentences: SST-2's")
    add("--infinity", action="append", metavar="COMMAND", help="its Python and flags; repeatable")
    given = parser.parse_args(arguments)
    if not (given.soak or given.texts or shutil.which("wrk")):
        parser.error("the race needs wrk on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        if given.soak:
            soak.run(Path(folder), given.soak, given.rate)
        elif given.texts:
            settings = given.infinity or (), given.cores, given.rounds, given.seconds
            texts.run(Path(folder), given.texts, *settings)
        else:
            race.run(Path(folder), given.mlserver, given.cores, given.rounds, given.seconds)


if __name__ == "__main__":
    main()
