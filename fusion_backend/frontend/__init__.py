"""Torch in: capture, and the evaluation of the nodes that stay in torch."""
