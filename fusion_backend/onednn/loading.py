"""Finding the library, and checking that we can use it."""

import functools
import os
from importlib import metadata

from fusion_backend._util.locks import building
from fusion_backend.errors import FusionError
from fusion_backend.native import _core
from fusion_backend.onednn.api import OPENMP_RUNTIME, Api
from fusion_backend.onednn.library import Library

_WHEEL = "onednn-cpu-gomp"
_FILE = "libdnnl.so.3"

_loaded: list[Library] = []


def load(path: str | None = None) -> Library | None:
    """The library at `path`, else that of Intel's wheel, else None.

    The executor calls into one library, so a process keeps the first that it loads.
    """
    path = path or _wheel_library()
    if path is None:
        return None
    if os.path.exists(path):
        path = os.path.realpath(path)
    with building:
        if _loaded and _loaded[0].path == path:
            return _loaded[0]
        api = _open(path)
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


@functools.cache
def _wheel_library() -> str | None:
    try:
        files = metadata.files(_WHEEL) or []
    except metadata.PackageNotFoundError:
        return None
    paths = (str(file.locate()) for file in files if file.name == _FILE)
    return next(filter(os.path.exists, paths), None)


def _open(path: str) -> Api:
    try:
        api = Api(path)
    except OSError as error:
        hint = ""
        if "libstdc++" in str(error):
            own = os.path.join(os.path.dirname(path), "libstdc++.so.6")
            hint = f" It needs a newer C++ library than is loaded: set LD_PRELOAD={own}."
        raise FusionError(f"oneDNN cannot be loaded from {path}: {error}.{hint}") from error
    except AttributeError as error:
        raise FusionError(f"{path} is not oneDNN 3: {error}") from error
    version = api.call("version").contents
    if version.major != 3 or version.minor < 2:
        raise FusionError(
            f"{path} is oneDNN {version.major}.{version.minor}; 3.2 or a later 3.x is needed"
        )
    if version.cpu_runtime != OPENMP_RUNTIME:
        raise FusionError(f"{path} is a oneDNN that was not built for OpenMP")
    return api
