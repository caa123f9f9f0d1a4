"""How a value gets its rich form in a notebook without its package knowing about `display`."""

import importlib
from typing import Any


class Shown:
    """Jupyter shows it as `shardax.show` does."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return str(self._figure().html)

    def _figure(self) -> Any:
        return importlib.import_module("shardax").show(self)
