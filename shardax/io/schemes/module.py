"""What a scheme works with: one module's stored tensors and a config's settings, both checked on access."""

import functools
import math
import re
import warnings
from collections.abc import Callable, Collection, Mapping

import numpy as np
from numpy.typing import DTypeLike

from shardax.aliases import Parsed
from shardax.errors import FormatError, ShardaxWarning
from shardax.geometry.box import Shape
from shardax.io.transfer.view_tensor import as_tensor
from shardax.io.views.packed_view import Constant
from shardax.io.views.tensors import FileTensor
from shardax.io.views.view import Tensor, View

Settings = Mapping[str, Parsed]
Headers = dict[str, tuple[Shape, DTypeLike]]  # a shape and a dtype for each suffix

FLOATS = ("bfloat16", "float16", "float32")


class Module:
    """The tensors `<name>.<suffix>` that store one weight.

    Attributes:
        taken: The keys that the scheme has asked for, which the packed weight replaces.
        constants: The tensors among them that no device keeps.
    """

    def __init__(self, name: str, views: Mapping[str, View], separator: str = ".") -> None:
        self.name = name
        self._prefix = name + separator
        self.taken: list[str] = []
        self.constants: list[Constant] = []
        self._views = views
        self._tensors: dict[str, Tensor] = {}

    def has(self, suffix: str) -> bool:
        """Returns whether the module has a tensor with this suffix."""
        return self._prefix + suffix in self._views

    def take(self, suffix: str, dtypes: str | Collection[str], shape: Shape | None = None) -> View:
        """Returns the tensor, which must have one of `dtypes` and, if given, `shape`."""
        view = self._tensor(suffix)
        dtypes = (dtypes,) if isinstance(dtypes, str) else tuple(dtypes)
        if view.dtype.name not in dtypes or (shape is not None and view.shape != shape):
            expected = " or ".join(dtypes) + ("" if shape is None else f" {list(shape)}")
            raise FormatError(
                f"the config makes {view.key!r} {expected}, but it is {view.dtype} {list(view.shape)}"
            )
        return view

    def matrix(self, suffix: str, dtypes: str | Collection[str]) -> View:
        """Returns the tensor of codes, from whose shape the others' follow."""
        view = self.take(suffix, dtypes)
        if view.ndim < 2 or 0 in view.shape:
            raise FormatError(
                f"'{self._prefix}{suffix}' should be a matrix of codes, but is {list(view.shape)}"
            )
        return view

    def per_matrix(self, suffix: str, dtypes: str | Collection[str], leading: Shape) -> View:
        """Returns a tensor of one number for each matrix, with or without axes of one."""
        view = self.take(suffix, dtypes)
        if view.size != math.prod(leading):
            raise FormatError(f"'{self._prefix}{suffix}' should be one scale, but is {list(view.shape)}")
        return view

    def imply(self, view: View, values: Callable[[], np.ndarray], meaning: str) -> None:
        """Records that a tensor must hold `values`, so that no device needs it."""
        self.constants.append(Constant(view.tensors[0], lambda: values().astype(view.dtype), meaning))

    def carry(self, suffix: str) -> Callable[[], np.ndarray]:
        """Keeps a small tensor on the host for the export. Returns the function that reads it, once."""
        self.constants.append(carried(self._tensor(suffix)))
        return self.constants[-1].values

    def first_row(self, view: View) -> Callable[[], np.ndarray]:
        """Does what `carry` does, for the first row of a tensor that is exported anyway as part of the weight."""
        tensor = view.tensors[0]
        row = tensor
        if type(tensor) is FileTensor:
            row = FileTensor(
                tensor.key, view.shape[-1:], view.dtype, tensor.source, tensor.offset, tensor.meter
            )
        values = functools.cache(lambda: row.peek().reshape(-1)[: view.shape[-1]].copy())
        self.constants.append(Constant(tensor, values))
        return values

    def _tensor(self, suffix: str) -> Tensor:
        """Returns the tensor under its key, so that an export writes it back there, however its own file held it."""
        key = self._prefix + suffix
        if key not in self._views:
            raise FormatError(f"its scheme needs {key!r}, which is missing")
        if key not in self._tensors:
            self._tensors[key] = as_tensor(key, self._views[key])
            self.taken.append(key)
        return self._tensors[key]


def carried(tensor: Tensor) -> Constant:
    """Returns the constant for a small tensor that only an export needs."""
    return Constant(tensor, functools.cache(tensor.peek))


def setting(
    settings: Settings, name: str, allowed: Collection[object] | type, default: object = ...
) -> Parsed:
    """Returns a setting's value, which must be of the `allowed` type or among the `allowed` values.

    Strings are put in lower case. Without a `default`, the setting must be there.
    """
    value = settings.get(name)
    if value is None and default is not ...:
        return default
    if isinstance(value, str):
        value = value.lower()
    if isinstance(allowed, type):
        is_allowed = type(value) is allowed
        expected = f"of type {allowed.__name__}"
    else:
        is_allowed = value in list(allowed)
        expected = f"one of {list(allowed)}"
    if not is_allowed:
        raise FormatError(f"the setting {name!r} is {value!r}, and shardax reads it only if it is {expected}")
    return value


def pattern_of(text: str) -> re.Pattern[str]:
    """Compiles a regular expression from the config."""
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise FormatError(f"the config's {text!r} is no regular expression: {error}") from None


def whole_codes(words: int, bits: int, name: str) -> int:
    """Returns how many codes fill `words` 32-bit words."""
    if words * 32 % bits:
        raise FormatError(f"{words} words of {name!r} hold no whole number of the config's {bits}-bit codes")
    return words * 32 // bits


def warn_weights_only() -> None:
    """Warns of the memory and time that a runtime which quantizes more than the weights would save."""
    warnings.warn(
        "The config asks for quantized activations or a quantized cache too. shardax quantizes only the "
        "weights, so activations and the cache take the memory and time of the dtype that the model computes in.",
        ShardaxWarning,
        stacklevel=2,
    )


def block_of(settings: Settings, name: str) -> tuple[int, int]:
    """Returns a setting that gives the outputs and inputs of a block."""
    block = setting(settings, name, list)
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise FormatError(f"the setting {name!r} should be two positive integers, but is {block}")
    return block[0], block[1]
