"""Prints the project's requirements, with those of the extras that the arguments name."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [project["optional-dependencies"][name] for name in sys.argv[1:]]
for group in (project["dependencies"], *extras):
    print(*group, sep="\n")
