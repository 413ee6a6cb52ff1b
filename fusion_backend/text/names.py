"""Telling a text model's name from the other things that stand for a model."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from fusion_backend._util.formats import OTHER_SUFFIXES

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {".fused", ".json", ".pt2", *OTHER_SUFFIXES}


def is_text_model(model: Any) -> bool:
    """Whether it is `owner/name` on the hub, a saved folder, or an object of those libraries."""
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if os.path.exists(path):
            has_config = any(os.path.isfile(path / x) for x in ("config.json", "modules.json"))
            return has_config and not any(path.glob("*.fused"))
        is_name = isinstance(model, str) and _HUB_NAME.fullmatch(model)
        return bool(is_name) and path.suffix.lower() not in _FILE_SUFFIXES
    library = sys.modules.get("sentence_transformers")
    return library is not None and isinstance(
        model, library.SentenceTransformer | library.CrossEncoder
    )
