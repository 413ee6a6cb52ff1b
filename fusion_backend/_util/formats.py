"""Recognising the files of torch's that users take for a model that we can read."""

import os
import zipfile

_LEGACY_PICKLE = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"  # how `torch.save` began a file before 1.6
_TORCHSCRIPT = (
    "it is a TorchScript file. Load it with torch.jit.load, and optimize that module on an example"
)
_PICKLE = (
    "it was written by torch.save, and holds weights or a pickled module but no graph. Build the "
    "model in Python, load them, and optimize it on an example"
)

OTHER_SUFFIXES = {".bin", ".ckpt", ".onnx", ".params", ".pkl", ".pt", ".pth", ".py", ".safetensors"}


def foreign_format(path: str | os.PathLike[str]) -> str | None:
    """What the file is and what to do with it. None for any other file, and for one unread."""
    if not os.path.isfile(path):  # a pipe would wait for a writer
        return None
    try:
        with open(path, "rb") as file:
            if file.read(len(_LEGACY_PICKLE)) == _LEGACY_PICKLE:
                return _PICKLE
            members = {name.partition("/")[2] for name in zipfile.ZipFile(file).namelist()}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    if "constants.pkl" in members:
        return _TORCHSCRIPT
    return _PICKLE if "data.pkl" in members else None
