"""Saving a training state and restoring it into any layout, through Orbax or rank records."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["args", "records"])
