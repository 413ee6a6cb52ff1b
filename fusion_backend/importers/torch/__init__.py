"""Capture: from a torch model or an exported program to a graph, checked against eager.

capture.py      the steps, in order
tracing.py      running and exporting the model; `patches`, `guards`, `plain_sizes`, `reads` and
                `scripted` make export follow ordinary code
convert.py      from export's graph to ours, by the converters in aten/
trials.py       comparing a trace with eager, on inputs that `size_trials`, `lost_reads` and
                `key_order` choose
"""
