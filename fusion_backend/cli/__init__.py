"""The `fusion-backend` command. `app` declares the commands, and a file beside it does each."""

from fusion_backend.cli.app import main

__all__ = ["main"]
