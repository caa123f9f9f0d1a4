"""The protocol for a leaf that is one logical array held as several, such as a packed weight."""

import abc
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import treescope
from flax import nnx
from jax.sharding import NamedSharding
from treescope.renderers import TreescopeSubtreeRenderer

from shardax.layouts.features import Features
from shardax.shown import Shown


class Frozen(nnx.Variable):
    """The Variable that holds a composite in an NNX module. It is no `Param`, so it gets no gradient."""


class Buffer(Frozen):
    """A stored constant of a model. Nothing trains it, and it keeps its dtype when the weights are cast."""


class Composite(Shown, abc.ABC):
    """A pytree node whose parts are laid out, moved and stored each on its own.

    A part is an array or a `jax.ShapeDtypeStruct`, or a `FlatArray` under a flat or ragged layout.
    A spec over the logical axes splits each part along the axes that follow them. A part that is too
    short to split, such as the scales when a cut falls inside a group, is repeated on each device.
    """

    features: Features | None = None
    """If it is the matrix of a kernel with more axes, those axes."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The logical shape."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The dtype of the logical values."""

    @property
    @abc.abstractmethod
    def sharding(self) -> NamedSharding | None:
        """The split of the logical axes. It is static, as a tracer on an Auto mesh does not show one."""

    @abc.abstractmethod
    def parts(self) -> dict[str, Any]:
        """Returns the arrays, by name."""

    @abc.abstractmethod
    def with_parts(self, parts: Mapping[str, Any], sharding: NamedSharding | None) -> Self:
        """Returns the same composite over other arrays, split by `sharding`."""

    @abc.abstractmethod
    def part_axes(self) -> dict[str, tuple[int | None, ...]]:
        """Returns for each axis of each part the logical axis that it follows, or None if it is never split."""

    @abc.abstractmethod
    def grain(self) -> tuple[int, ...]:
        """Returns for each logical axis the number of elements that no cut may separate."""

    def __treescope_repr__(self, path: str | None, subtree_renderer: TreescopeSubtreeRenderer) -> object:
        fields = {"format": getattr(self, "format", None), **self.parts()}
        return treescope.repr_lib.render_object_constructor(type(self), fields, path, subtree_renderer)
