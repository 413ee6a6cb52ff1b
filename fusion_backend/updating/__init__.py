"""New weights and new rows for a bound model. docs/updates.md says what a caller can rely on.

update.py    the steps of one update
checks.py    what a caller gives, as arrays under the names that the graph knows
remaking.py  a Symbol with the new values, for a new binding
patches.py   rows written in place, into a table and into all that was made of it
gate.py      how a call sees all of such a write, or none of it
"""
