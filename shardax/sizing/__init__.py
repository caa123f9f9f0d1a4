"""Whether a training step fits its GPUs, found by compiling it for them. None need be present."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
