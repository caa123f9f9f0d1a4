"""Any checkpoint, into any layout, on any mesh, and back.

The public names are listed in `__init__.pyi` and imported on first use, so that reading a
checkpoint's headers does not pay for importing Flax and Orbax.
"""

import sys

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Orbax's v1 Checkpointer knows only the handlers that there were when it was made.
if "orbax.checkpoint" in sys.modules:
    __getattr__("args")
