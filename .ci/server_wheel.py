"""Copies a wheel into a folder, as one that requires the extra `serve` and no torch.

No extra can take a requirement away. So this is a local version, as torch's own `+cpu` is.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

wheel, target = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    subprocess.run([sys.executable, "-m", "wheel", "unpack", wheel, "--dest", folder], check=True)
    (info,) = Path(folder).glob("*/*.dist-info")
    head, description = (info / "METADATA").read_text(encoding="utf-8").split("\n\n", 1)
    head = re.sub(r"\nRequires-Dist: torch>.*", "", head).replace('; extra == "serve"', "")
    head = re.sub(r"\nVersion: .*", r"\g<0>+server", head)
    (info / "METADATA").write_text(f"{head}\n\n{description}", encoding="utf-8")
    info.rename(info.with_stem(f"{info.stem}+server"))
    Path(target).mkdir(exist_ok=True)
    subprocess.run([sys.executable, "-m", "wheel", "pack", info.parent, "-d", target], check=True)
