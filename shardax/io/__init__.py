"""The one engine that reads and writes checkpoints. These names add a file format or a quantization scheme."""

import lazy_loader

from shardax.io.transfer.view_reader import ViewReader as _ViewReader
from shardax.io.views.view import View as _View

_View.reader = _ViewReader()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
