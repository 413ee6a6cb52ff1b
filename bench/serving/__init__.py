"""The server's benchmark: single rows of Wide & Deep, over 32 connections on loopback.

    python -m bench.serving --mlserver PATH    the `race`, which needs wrk
    python -m bench.serving --soak 600         the `soak`: checked answers, with model swaps
    python -m bench.serving --texts dev.tsv    `texts`: MiniLM against Infinity, under a `load`

`servers` starts each contestant. `unbatched` and `mlserver_runtime` run inside two of them.
"""
