"""What `optimize` does for its `precision`: convert the model, and measure what that costs."""

from fusion_backend.precision.api import Precision

__all__ = ["Precision"]
