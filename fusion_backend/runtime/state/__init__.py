"""The buffers that a model's calls change.

buffers.py   their values, with an undo log, so that a call changes all of them or none
writes.py    finding that a large buffer's new value is its old one with a few parts written
in_place.py  running such a graph in stages, with those parts written in place between them
"""
