"""Comparing one computation with another: under FUSION_VERIFY, in `compare`, and at capture.

closeness.py      the rule for when an answer is close to the expected one
tolerance.py      how far rounding alone can move each element, measured by adding noise
readings.py       results on which correct kernels disagree, such as those at NaN
verification.py   FUSION_VERIFY
comparison.py     `compare`
"""
