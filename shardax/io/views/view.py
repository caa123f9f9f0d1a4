"""Lazy arrays that answer "which stored elements fill this box?".

Index steps change only the map to the stored elements, so a device's box reaches byte ranges
before anything is read. Casts and other value steps run after the read.
"""

import bisect
import functools
import itertools
import math
import numbers
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from shardax.dtypes import as_dtype, is_float
from shardax.errors import FormatError, RuleError
from shardax.geometry.box import Box, Shape, row_major_strides
from shardax.geometry.index_maps import IndexMap
from shardax.io.views import steps
from shardax.io.views.steps import Step
from shardax.shown import Shown

if TYPE_CHECKING:
    from shardax.io.views.tensors import Tensor
    from shardax.layouts.kinds import Layout
    from shardax.layouts.targets import AnyMesh
    from shardax.quant.formats import Format

Resolved = Iterator[tuple["View", IndexMap, tuple[Step, ...]]]


class Reader(Protocol):
    """What fetches the values that views describe. The package `shardax.io` gives them one."""

    def read(self, view: "View") -> np.ndarray:
        """Reads a dense view into host memory."""

    def load(self, view: "View", layout: "Layout | None", mesh: "AnyMesh | None") -> Any:
        """Reads a view onto devices."""


class View(Shown):
    """A tensor of a checkpoint, or something made from tensors, that has not been read.

        kernel = checkpoint["up_proj.weight"].T.astype(jnp.float32).load(P(None, "tp"), mesh)

    Attributes:
        shape: The logical shape.
        dtype: The dtype of the values; for a packed weight, the one that it computes in.
        format: The quantization format of a packed weight, else None.
    """

    __slots__ = ("dtype", "shape")
    shape: Shape
    dtype: np.dtype
    format: "Format | None" = None
    reader: ClassVar[Reader]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def tensors(self) -> "list[Tensor]":
        """The stored tensors behind the view. Each has a `key`, and in a file a `file` and `byte_range`."""
        return list(dict.fromkeys(tensor for base in self._bases() for tensor in base.tensors))

    @property
    def lossy(self) -> bool:
        """Whether a step rounds, so that exporting does not give back the stored bits."""
        return any(base.lossy for base in self._bases())

    @property
    def T(self) -> "View":
        """The view with its axes reversed."""
        return self._transposed(tuple(range(len(self.shape) - 1, -1, -1)))

    def transpose(self, *axes: int | Sequence[int]) -> "View":
        """Returns the view with its axes in the given order."""
        given = integers(axes)
        order = tuple(self._axis(axis) for axis in given)
        if given and sorted(order) != list(range(self.ndim)):
            raise RuleError(f"transpose{given} must name each axis of {self.shape} once.")
        return self._transposed(order) if given else self.T

    def reshape(self, *shape: int | Sequence[int]) -> "View":
        """Returns the same elements in another shape. One size may be -1."""
        wanted = integers(shape)
        known = math.prod(size for size in wanted if size != -1)
        sizes = tuple(self.size // known if size == -1 and known else size for size in wanted)
        if math.prod(sizes) != self.size or wanted.count(-1) > 1 or any(size < 0 for size in sizes):
            raise RuleError(f"{self.shape} has {self.size} elements and cannot be reshaped to {wanted}.")
        return self._reshaped(sizes)

    def __getitem__(self, index: Any) -> "View":
        """Integers, slices, `...` and None, as in NumPy."""
        entries = list(index) if isinstance(index, tuple) else [index]
        if not all(
            e is None or e is ... or type(e) in (slice, int) or isinstance(e, np.integer) for e in entries
        ):
            raise RuleError(f"A view takes integers, slices, ... and None as indices, but got {index!r}.")
        taken = sum(entry is not None and entry is not ... for entry in entries)
        if taken > self.ndim or entries.count(...) > 1:
            raise RuleError(f"The index {index!r} has more axes than the shape {self.shape}.")
        at = entries.index(...) if ... in entries else len(entries)
        entries[at : at + 1] = [slice(None)] * (self.ndim - taken)
        ranges: list[range] = []
        shape = []
        for entry in entries:
            if entry is None:
                shape.append(1)
                continue
            axis = range(self.shape[len(ranges)])
            try:
                picked = axis[entry]
            except (IndexError, TypeError, ValueError):
                raise RuleError(f"{entry!r} is no index into axis {len(ranges)} of {self.shape}.") from None
            ranges.append(picked if isinstance(picked, range) else range(picked, picked + 1))
            shape += [len(picked)] if isinstance(picked, range) else []
        return self._sliced(tuple(ranges))._reshaped(tuple(shape))

    def split(self, sizes: int | Sequence[int], index: int, axis: int = 0, groups: int = 1) -> "View":
        """Piece `index` of a fused tensor.

        Args:
            sizes: The pieces' proportions along `axis`, or their number if they are equal.
            index: Which piece.
            axis: The fused axis.
            groups: The axis holds this many groups, such as heads, each with its part of every piece.
        """
        shares = integers((sizes,))
        shares = shares if isinstance(sizes, Sequence) else (1,) * shares[0]
        index, groups = integers((index, groups))
        axis = self._axis(axis)
        if not shares or min(*shares, groups) < 1 or self.shape[axis] % (sum(shares) * groups):
            raise RuleError(
                f"Axis {axis} of {self.shape} is not {groups} group(s) in the proportions {shares}."
            )
        if not 0 <= index < len(shares):
            raise RuleError(f"A split into {len(shares)} pieces has no piece {index}.")
        unit = self.shape[axis] // (sum(shares) * groups)
        piece = slice(unit * sum(shares[:index]), unit * sum(shares[: index + 1]))
        lead = (slice(None),) * axis
        if groups == 1:
            return self[(*lead, piece)]
        before = self.shape[:axis]
        after = self.shape[axis + 1 :]
        grouped = self._reshaped((*before, groups, unit * sum(shares), *after))[(*lead, slice(None), piece)]
        return grouped._reshaped((*before, groups * unit * shares[index], *after))

    def astype(self, dtype: Any) -> "View":
        """Returns the values rounded to `dtype`. A packed weight stays packed, and computes in it."""
        dtype = as_dtype(dtype)
        return self if dtype == self.dtype else Mapped(self, _cast(self.dtype, dtype))

    def negate_log(self) -> "View":
        """Returns `log(-x)` of negative values."""
        return Mapped(self._of_floats("negate_log"), steps.negate_log(self.dtype))

    def add(self, amount: float) -> "View":
        """Returns `x + amount`, such as the 1 that some checkpoints leave out of a norm's gain."""
        if not isinstance(amount, numbers.Real):
            raise RuleError(f"add takes a number, but got {amount!r}.")
        return Mapped(self._of_floats("add"), steps.add(self.dtype, amount))

    def load(self, layout: "Layout | None" = None, mesh: "AnyMesh | None" = None) -> Any:
        """Reads the view into a layout: a `jax.Array`, a `FlatArray` or a `PackedArray`."""
        return self.reader.load(self, layout, mesh)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """`np.asarray(view)` reads the values into host memory."""
        if self.format is not None:
            raise FormatError(
                f"{self} is packed, and is not made dense silently. Call sx.dequantize(view.load())."
            )
        values = self.reader.read(self)
        return values if dtype is None else values.astype(dtype)

    def resolve(self, index_map: IndexMap, after: tuple[Step, ...] = ()) -> Resolved:
        """Returns the views that hold elements themselves, each with its part of the map and the steps to apply."""
        yield self, index_map, after

    def __repr__(self) -> str:
        keys = [tensor.key for tensor in self.tensors]
        more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
        packed = f", {self.format}" if self.format else ""
        return f"View({self.dtype}{list(self.shape)}{packed}, from {keys[0]!r}{more})"

    def _bases(self) -> "Sequence[View]":
        raise NotImplementedError

    def _transposed(self, order: Shape) -> "View":
        strides = _strides(self.shape)
        return Strided(self, tuple([self.shape[a] for a in order]), 0, tuple([strides[a] for a in order]))

    def _reshaped(self, shape: Shape) -> "View":
        return self if shape == self.shape else Strided(self, shape, 0, None)

    def _sliced(self, ranges: tuple[range, ...]) -> "View":
        strides = _strides(self.shape)
        offset = sum(picked.start * stride for picked, stride in zip(ranges, strides, strict=True))
        scaled = tuple(picked.step * stride for picked, stride in zip(ranges, strides, strict=True))
        return Strided(self, tuple(map(len, ranges)), offset, scaled)

    def _joined(self, views: "Sequence[View]", axis: int) -> "View":
        return Joined(views, axis)

    def _axis(self, axis: int) -> int:
        if axis not in range(-self.ndim, self.ndim):
            raise RuleError(f"The shape {self.shape} has no axis {axis!r}.")
        return axis % self.ndim

    def _of_floats(self, step: str) -> "View":
        if self.format is not None or not is_float(self.dtype):
            raise RuleError(
                f"{step} needs dense floating-point values, but these are {self.format or self.dtype}."
            )
        return self


class Strided(View):
    """Element `i` is element `offset + i·strides` of the flat base. No strides means a reshape."""

    __slots__ = ("base", "offset", "strides")

    def __init__(self, base: View, shape: Shape, offset: int, strides: Shape | None) -> None:
        self.base = base
        self.offset = offset
        self.strides = strides
        self.shape = shape
        self.dtype = base.dtype

    def resolve(self, index_map: IndexMap, after: tuple[Step, ...] = ()) -> Resolved:
        parts = (
            [index_map]
            if self.strides is None
            else index_map.restrided(self.shape, self.offset, self.strides)
        )
        for part in parts:
            yield from self.base.resolve(part, after)

    def _bases(self) -> Sequence[View]:
        return (self.base,)


class Mapped(View):
    """The base's values after one step."""

    __slots__ = ("base", "step")

    def __init__(self, base: View, step: Step) -> None:
        self.base = base
        self.shape = base.shape
        self.dtype = step.dtype
        self.step = step

    @property
    def lossy(self) -> bool:
        return self.step.lossy or self.base.lossy

    def resolve(self, index_map: IndexMap, after: tuple[Step, ...] = ()) -> Resolved:
        return self.base.resolve(index_map, (self.step, *after))

    def _bases(self) -> Sequence[View]:
        return (self.base,)


class Joined(View):
    """Views side by side along one axis."""

    __slots__ = ("axis", "edges", "views")

    def __init__(self, views: Sequence[View], axis: int) -> None:
        self.views = tuple(views)
        self.axis = axis
        self.dtype = views[0].dtype
        self.edges = list(itertools.accumulate((view.shape[axis] for view in views), initial=0))
        self.shape = (*views[0].shape[:axis], self.edges[-1], *views[0].shape[axis + 1 :])

    def resolve(self, index_map: IndexMap, after: tuple[Step, ...] = ()) -> Resolved:
        if self.axis == 0:  # each view is then one stretch, and a map inside it only shifts
            row = math.prod(self.shape[1:])
            at = bisect.bisect_right(self.edges, index_map.source // row) - 1
            if index_map.end <= self.edges[at + 1] * row:
                shifted = index_map._replace(source=index_map.source - self.edges[at] * row)
                yield from self.views[at].resolve(shifted, after)
                return
        bounds = list(index_map.bounds(self.shape))
        first = bisect.bisect_right(self.edges, min(box.offsets[self.axis] for box in bounds)) - 1
        last = bisect.bisect_left(self.edges, max(box.ends[self.axis] for box in bounds))
        for view, edge in zip(self.views[first:last], self.edges[first:last], strict=True):
            offsets = tuple(edge if axis == self.axis else 0 for axis in range(self.ndim))
            for part in index_map.clipped(self.shape, Box(offsets, view.shape)):
                yield from view.resolve(part, after)

    def _bases(self) -> Sequence[View]:
        return self.views


def concatenate(views: Sequence[View], axis: int) -> View:
    """Returns the views joined along an axis that they have."""
    first = views[0]
    axis = first._axis(axis)
    for view in views:
        alike = view.shape[:axis] == first.shape[:axis] and view.shape[axis + 1 :] == first.shape[axis + 1 :]
        if not alike or view.ndim != first.ndim or (view.dtype, view.format) != (first.dtype, first.format):
            raise RuleError(
                f"{first} and {view} cannot be joined: they need one dtype, one format and equal sizes "
                f"off axis {axis}."
            )
    return first._joined(views, axis)


def stack(views: Sequence[View], axis: int) -> View:
    """Returns the views joined along a new axis."""
    ndim = views[0].ndim + 1
    if not -ndim <= axis < ndim:
        raise RuleError(f"A stack of {views[0].shape} has no axis {axis}.")
    axis %= ndim
    return concatenate([view._reshaped((*view.shape[:axis], 1, *view.shape[axis:])) for view in views], axis)


_strides = functools.lru_cache(1024)(row_major_strides)
_cast = functools.cache(steps.cast)


def integers(arguments: tuple[Any, ...]) -> Shape:
    """Integers that were given one by one or as one sequence."""
    given = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments
    try:
        return tuple(map(operator.index, given))
    except TypeError:
        raise RuleError(f"Expected integers, but got {arguments!r}.") from None
