"""How a value gets its rich form in a notebook without its package knowing about `display`."""

import importlib
from typing import Any


class Shown:
    """The base of a class whose instances Jupyter displays with `shardax.show`."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return str(self._figure().html)

    def _figure(self) -> Any:
        return importlib.import_module("shardax").show(self)
