"""A race against MXNet 1.9.1 on its own files: `python -m bench.mxnet`.

MXNet needs an old NumPy, and so an environment of its own, which `make mxnet` makes. `models` and
`peer` run there, and import nothing else of this project.
"""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = Path(os.environ.get("MXNET_PYTHON", ROOT / ".venv/mxnet/bin/python"))
