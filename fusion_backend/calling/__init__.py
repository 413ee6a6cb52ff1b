"""How a model is called: its arguments, the shapes that they may have, and its results.

Graphs take and give flat lists of tensors. This maps the model's own convention onto that, and
needs no torch to do so.
"""
