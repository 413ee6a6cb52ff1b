"""Finding the best library at hand, and checking that we can use it."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from fusion_backend.errors import FusionError
from fusion_backend.native import _core
from fusion_backend.onednn.api import OPENMP_RUNTIME, Api

_WHEEL = "onednn-cpu-gomp"
_FILE = "libdnnl.so.3"
_WHEELS_MINOR = 2  # Intel's wheels for OpenMP end at 3.2, which is also the oldest that we take
_OPENMP_FUNCTION = "omp_get_max_threads"


class Choice(NamedTuple):
    path: str | None
    why: str
    passed_over: tuple[str, ...] = ()  # the reason for each other library that was found


@functools.cache
def choose() -> Choice:
    """A library of the conda environment or the system if that is newer, and else the wheel's."""
    wheel, passed_over = _wheel_library(), []
    for path, owner in _candidates():
        try:
            minor = open_library(path).call("version").contents.minor
        except FusionError as error:
            passed_over.append(str(error))
            continue
        if wheel is None or minor > _WHEELS_MINOR:
            rival = "is newer than the wheel's" if wheel else f"{_WHEEL}'s is missing"
            return Choice(path, f"it is {owner}, and {rival}", tuple(passed_over))
        if os.path.realpath(path) != os.path.realpath(wheel):
            passed_over.append(f"{path} is no newer than the wheel's")
    if wheel is None:
        return Choice(None, _why_absent(), tuple(passed_over))
    return Choice(wheel, f"it is {_WHEEL}'s, and no newer one serves", tuple(passed_over))


def _why_absent() -> str:
    try:
        version = metadata.version(_WHEEL)
    except metadata.PackageNotFoundError:
        return f"{_WHEEL} is not installed, and FUSION_ONEDNN_LIBRARY names no other {_FILE}"
    return (
        f"{_WHEEL} is installed without its {_FILE}, which `pip install --target` drops. Run "
        f"`pip install --prefix FOLDER {_WHEEL}=={version}`, and set "
        f"FUSION_ONEDNN_LIBRARY=FOLDER/lib/{_FILE}"
    )


def _wheel_library() -> str | None:
    try:
        files = metadata.files(_WHEEL) or []
    except metadata.PackageNotFoundError:
        return None
    paths = (str(file.locate()) for file in files if file.name == _FILE)
    return next(filter(os.path.exists, paths), None)


def _candidates() -> Iterator[tuple[str, str]]:
    """The system's is looked up first: later, its name would stand for one that we loaded."""
    system = _on_the_loaders_path()
    own = sys.prefix if Path(sys.prefix, "conda-meta").is_dir() else None
    prefix = own or os.environ.get("CONDA_PREFIX")
    if prefix and (path := Path(prefix, "lib", _FILE)).exists():
        yield str(path), "the conda environment's"
    if system:
        yield system, "the system's"


def _on_the_loaders_path() -> str | None:
    try:
        return _file_of(ctypes.CDLL(_FILE), "dnnl_version")
    except OSError as error:  # one that is there and does not load gets its reason in `choose`
        return None if str(error).startswith(f"{_FILE}: cannot open") else _FILE


def _file_of(library: ctypes.CDLL, function: str) -> str | None:
    """Which file defines a function: the library's own, or one that it links against."""
    if not hasattr(library, function):
        return None
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(ctypes.cast(getattr(library, function), ctypes.c_void_p), info)
    return os.path.realpath(os.fsdecode(info[0] or b""))


def open_library(path: str) -> Api:
    """Raises FusionError, with the reason, for one that we cannot use."""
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
    if version.major != 3 or version.minor < _WHEELS_MINOR:
        raise FusionError(
            f"{path} is oneDNN {version.major}.{version.minor}; 3.2 or a later 3.x is needed"
        )
    if version.cpu_runtime != OPENMP_RUNTIME:
        raise FusionError(f"{path} is a oneDNN that was not built for OpenMP")
    theirs, ours = (_file_of(ctypes.CDLL(x), _OPENMP_FUNCTION) for x in (path, _core.__file__))
    if theirs != ours:
        raise FusionError(
            f"{path} runs on the OpenMP of {theirs or 'its own'}, and this process on {ours}. It "
            "would ignore our thread counts, and its threads would compete with ours"
        )
    return api
