"""Training state on disk: everything that touches Orbax, and rank records."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["args", "records"])
