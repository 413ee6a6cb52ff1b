"""Comparing one computation with another: under FUSION_VERIFY, in `compare`, and at capture."""
