"""From MXNet's `-symbol.json` and `.params` files to our graph, with no need of MXNet.

`symbol_file` and `params_file` read the two formats. `convert` turns the nodes into ours by the
table in `operators/`, and `free_sizes` repeats that to find which input sizes may stay free.
"""
