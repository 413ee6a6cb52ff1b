"""Computing once what is the same along an axis, such as one user's features beside N candidates.

A value that an `expand` repeats is kept at the size of one repeat, and ops that keep the axis apart
run on that (`repeats.py`). Where it meets other values in a concat, the layer or the sum that reads
the concat is split (`splits.py`):

    concat(user, item) @ W.T = item @ Wi.T + user @ Wu.T

The last term has one row, and so is a bias.
"""

from fusion_backend.runtime.rewrites.sharing.rewrite import share_values

__all__ = ["share_values"]
