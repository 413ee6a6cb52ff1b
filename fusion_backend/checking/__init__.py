"""Comparing one computation with another: under FUSION_VERIFY, in `compare`, and at capture.

closeness.py        the rule for when an answer is close to the expected one
tolerance.py        how far rounding alone can move each element, measured by adding noise
special_values.py   where correct kernels disagree: at NaN, overflow and underflow
verification.py     FUSION_VERIFY
comparison.py       `compare`
"""
