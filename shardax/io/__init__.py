"""The one engine that reads and writes checkpoints. These names add a file format or a quantization scheme."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
