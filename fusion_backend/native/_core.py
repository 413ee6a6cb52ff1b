"""Python prefers the compiled module of this name, so this file runs only where that is missing."""

raise ImportError(
    "fusion_backend's compiled extension is not built for this Python. "
    "Install the package with pip, or run `make` in a checkout"
)
