"""Loading the one library of this process."""

import os

from fusion_backend._util.locks import building
from fusion_backend.errors import FusionError
from fusion_backend.native import _core
from fusion_backend.onednn.finding import choose, open_library
from fusion_backend.onednn.library import Library

_loaded: list[Library] = []


def load(path: str | None = None) -> Library | None:
    """The library at `path`, else the best at hand, else None.

    The executor calls into one library, so a process keeps the first that it loads.
    """
    path = path or choose().path
    if path is None:
        return None
    if os.path.exists(path):
        path = os.path.realpath(path)
    with building:
        if _loaded and _loaded[0].path == path:
            return _loaded[0]
        api = open_library(path)
        if _loaded:
            raise FusionError(
                f"oneDNN cannot be loaded from {path}: this process already uses {_loaded[0].path}."
                " Set FUSION_ONEDNN_LIBRARY before the first model is bound."
            )
        library = Library(path, api)
        functions = {name: api.address_of(name) for name in _core.ONEDNN_FUNCTIONS}
        _core.bind_onednn(functions, library.engine.address)
        _loaded.append(library)
        return library
