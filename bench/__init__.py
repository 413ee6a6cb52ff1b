"""The benchmark: a race between this backend and its peers on the same models and inputs.

    python -m bench           the race; `--list` names its rows and engines
    python -m bench.chart     a chart of a race's JSON
    python -m bench.pages     the docs' tables, from the results of each CPU
    python -m bench.sparse    calls now and then, beside a busy process
    python -m bench.probes    costs other than a call's: partitioning, new shapes, memory
    python -m bench.updates   new weights and rows, in a process and in the server

`rows` says what is run, on the `models`; `engines` says how each contestant is set up. `race`
gives each engine a `worker` process, and `table` prints the `results`. It needs Linux.
"""
