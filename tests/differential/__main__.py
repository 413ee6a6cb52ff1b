"""The long run: `python -m tests.differential --help`. A graph is a function of its seed."""

import argparse
import faulthandler
import gc
import logging
import os
import random
import sys
import time
import traceback
from collections import Counter

os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

from fusion_backend.runtime import memory, rewrites
from tests.differential.blocks import write_program
from tests.differential.check import check, shares, unreached, unreached_skips
from tests.differential.real_sizes import write_real_program


def main():
    parser = argparse.ArgumentParser(description="Check random models against eager.")
    parser.add_argument("--first", type=int, default=0, help="the first graph's seed")
    parser.add_argument("--graphs", type=int, default=20_000)
    parser.add_argument("--real-sizes", action="store_true", help="draw layers of real sizes")
    parser.add_argument(
        "--export-every",
        type=int,
        default=20,
        metavar="N",
        help="a graph whose seed N divides goes through torch.export, with free sizes",
    )
    arguments = parser.parse_args()
    faulthandler.enable()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    memory.GUARD_BYTES, rewrites.VERIFY = memory.ALIGNMENT, True
    gc.freeze()
    gc.set_threshold(50_000)  # a graph's objects then die before the collector walks them

    write = write_real_program if arguments.real_sizes else write_program
    reached, sources, failed = Counter(), set(), []
    for done, seed in enumerate(range(arguments.first, arguments.first + arguments.graphs), 1):
        program = write(random.Random(seed))
        sources.add(hash(repr(program)))
        try:
            reached += check(program, exported=seed % arguments.export_every == 0)
        except Exception:
            failed.append(seed)
            print(f"\nSeed {seed} fails:{program!r}\n{traceback.format_exc(-3)}", flush=True)
        if done % 250 == 0:
            print(f"{done} graphs, {len(failed)} failed, {time.process_time():.0f} s", flush=True)

    for name, count in sorted(reached.items()):
        print(f"{count:14,} {name}")
    print(
        f"{arguments.graphs} graphs, {len(sources)} distinct, in {time.process_time():.0f} s of CPU"
    )
    if not arguments.real_sizes:
        print(f"Patterns that no graph reached: {', '.join(unreached(reached)) or 'none'}")
        print(f"Skips that no graph reached: {', '.join(unreached_skips(reached)) or 'none'}")
    leniencies = dict(shares(reached))
    for line, is_in_cap in leniencies.items():
        print(line if is_in_cap else f"{line}: TOO MANY")
    print(f"Seeds that fail: {failed or 'none'}")
    return bool(failed) or not all(leniencies.values())


if __name__ == "__main__":
    sys.exit(main())
