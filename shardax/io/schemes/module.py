"""What a scheme works with: one module's stored tensors and a config's settings, both checked on access."""

import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from shardax.errors import FormatError, ShardaxWarning
from shardax.geometry.box import Shape
from shardax.io.views.packed_view import Constant
from shardax.io.views.view import View

Settings = Mapping[str, Any]
Headers = dict[str, tuple[Shape, Any]]  # a shape and a dtype for each suffix

FLOATS = ("bfloat16", "float16", "float32")


class Module:
    """The tensors `<name>.<suffix>` that store one weight."""

    def __init__(self, name: str, views: Mapping[str, View]) -> None:
        self.name = name
        self.taken: list[str] = []
        self.constants: list[Constant] = []
        self._views = views

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self._views

    def take(self, suffix: str, dtypes: str | Collection[str], shape: Shape | None = None) -> View:
        """The tensor, which must have one of `dtypes` and, if given, `shape`."""
        key = f"{self.name}.{suffix}"
        if key not in self._views:
            raise FormatError(f"its scheme needs {key!r}, which is missing")
        view = self._views[key]
        dtypes = (dtypes,) if isinstance(dtypes, str) else tuple(dtypes)
        if view.dtype.name not in dtypes or (shape is not None and view.shape != shape):
            expected = " or ".join(dtypes) + ("" if shape is None else f" {list(shape)}")
            raise FormatError(
                f"the config makes {key!r} {expected}, but it is {view.dtype} {list(view.shape)}"
            )
        self.taken.append(key)
        return view

    def matrix(self, suffix: str, dtypes: str | Collection[str]) -> View:
        """The tensor of codes, from whose shape the others' follow."""
        view = self.take(suffix, dtypes)
        if view.ndim < 2 or 0 in view.shape:
            raise FormatError(
                f"'{self.name}.{suffix}' should be a matrix of codes, but is {list(view.shape)}"
            )
        return view

    def imply(self, view: View, values: Callable[[], np.ndarray], meaning: str) -> None:
        """Records that a tensor must hold `values`, so that no device needs it."""
        self.constants.append(Constant(view.tensors[0], lambda: values().astype(view.dtype), meaning))

    def carry(self, suffix: str) -> Callable[[], np.ndarray]:
        """Keeps a small tensor on the host for the export. Returns the function that reads it, once."""
        key = f"{self.name}.{suffix}"
        if key not in self._views:
            raise FormatError(f"its scheme needs {key!r}, which is missing")
        tensor = self._views[key].tensors[0]
        self.taken.append(key)
        self.constants.append(Constant(tensor, functools.cache(tensor.peek)))
        return self.constants[-1].values


def setting(settings: Settings, name: str, allowed: Collection[Any] | type, default: Any = ...) -> Any:
    """A setting's value, which must be of the `allowed` type or among the `allowed` values."""
    value = settings.get(name)
    if value is None and default is not ...:
        return default
    value = value.lower() if isinstance(value, str) else value
    if type(value) is not allowed if isinstance(allowed, type) else value not in list(allowed):
        expected = f"of type {allowed.__name__}" if isinstance(allowed, type) else f"one of {list(allowed)}"
        raise FormatError(f"the setting {name!r} is {value!r}, and shardax reads it only if it is {expected}")
    return value


def whole_codes(words: int, bits: int, name: str) -> int:
    """How many codes fill `words` 32-bit words."""
    if words * 32 % bits:
        raise FormatError(f"{words} words of {name!r} hold no whole number of the config's {bits}-bit codes")
    return words * 32 // bits


def warn_weights_only() -> None:
    warnings.warn(
        "The config asks for quantized activations too. shardax quantizes only the weights, so results "
        "are a little more exact than on a runtime that does both.",
        ShardaxWarning,
        stacklevel=2,
    )


def block_of(settings: Settings, name: str) -> tuple[int, int]:
    """A setting that gives the outputs and inputs of a block."""
    block = setting(settings, name, list)
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise FormatError(f"the setting {name!r} should be two positive integers, but is {block}")
    return block[0], block[1]
