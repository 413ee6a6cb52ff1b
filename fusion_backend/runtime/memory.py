"""The settings of a plan's arena."""

from fusion_backend import native

ALIGNMENT = 64
# Kept free on both sides of each temporary, and checked after each step. The tests turn it on.
GUARD_BYTES = ALIGNMENT if native.SANITIZED else 0
# A call that needs more runs in pieces, if its rows are independent.
MAX_ARENA_BYTES = 256 << 20
