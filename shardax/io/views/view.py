"""Lazy arrays that answer "which stored elements fill this box?".

Index steps change only the map to the stored elements, so a device's box reaches byte ranges
before anything is read. Casts and other value steps run after the read.
"""

import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from shardax.dtypes import as_dtype, is_float
from shardax.errors import CheckpointError, FormatError, RuleError
from shardax.geometry.box import Box, Shape, row_major_strides
from shardax.geometry.index_maps import IndexMap
from shardax.io.files.file import File
from shardax.io.views import steps
from shardax.io.views.indexing import Index, integers, selection
from shardax.io.views.steps import Step
from shardax.shown import Shown

if TYPE_CHECKING:
    import jax

    from shardax.layouts.flat_array import FlatArray
    from shardax.layouts.kinds import Layout
    from shardax.layouts.targets import AnyMesh
    from shardax.quant.formats import Format
    from shardax.quant.packed import PackedArray

Loaded: TypeAlias = "jax.Array | FlatArray | PackedArray"
"""What a view becomes on devices."""

Resolved = Iterator[tuple["View", IndexMap, tuple[Step, ...]]]
"""The views that hold elements themselves, each with its part of a map and the steps to apply to its values."""


class Reader(Protocol):
    """What fetches the values that views describe. The package `shardax.io` gives them one."""

    def read(self, view: "View") -> np.ndarray:
        """Reads a dense view into host memory."""

    def load(self, view: "View", layout: "Layout | None", mesh: "AnyMesh | None") -> Loaded:
        """Reads a view onto devices."""


class View(Shown):
    """A lazy array: a tensor of a checkpoint, or something made from tensors, that has not been read yet.

    Indexing, reshaping, transposing and casting return new views and read nothing. `load` reads the values
    onto devices, and `np.asarray` into host memory.

        kernel = checkpoint["up_proj.weight"].T.astype(jnp.float32).load(P(None, "tp"), mesh)

    Attributes:
        shape: The logical shape.
        dtype: The dtype of the values. For a packed weight it is the one that it computes in.
        format: The quantization format of a packed weight, and otherwise None.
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
        requested = integers(axes)
        if not requested:
            return self.T
        order = tuple(self._axis(axis) for axis in requested)
        if sorted(order) != list(range(self.ndim)):
            raise RuleError(f"transpose{requested} must name each axis of {self.shape} once.")
        return self._transposed(order)

    def reshape(self, *shape: int | Sequence[int]) -> "View":
        """Returns the same elements in another shape. One size may be -1."""
        wanted = integers(shape)
        known = math.prod(size for size in wanted if size != -1)
        sizes = tuple(self.size // known if size == -1 and known else size for size in wanted)
        if math.prod(sizes) != self.size or wanted.count(-1) > 1 or any(size < 0 for size in sizes):
            raise RuleError(f"{self.shape} has {self.size} elements and cannot be reshaped to {wanted}.")
        return self._reshaped(sizes)

    def __getitem__(self, index: Index) -> "View":
        """Returns the part that integers, slices, `...` and None select, as in NumPy."""
        ranges, shape = selection(index, self.shape)
        return self._sliced(ranges)._reshaped(shape)

    def split(self, sizes: int | Sequence[int], index: int, axis: int = 0, groups: int = 1) -> "View":
        """Returns one piece of a fused tensor, such as the keys of a joint query, key and value projection.

        Args:
            sizes: The pieces' proportions along `axis`, or their number if they are equal.
            index: Which piece.
            axis: The fused axis.
            groups: The axis holds this many groups, such as heads, each with its part of every piece.
        """
        shares = integers((sizes,))
        if not isinstance(sizes, Sequence):
            shares = (1,) * shares[0]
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
        leading = (slice(None),) * axis
        if groups == 1:
            return self[(*leading, piece)]
        before = self.shape[:axis]
        after = self.shape[axis + 1 :]
        by_group = self._reshaped((*before, groups, unit * sum(shares), *after))
        pieces = by_group[(*leading, slice(None), piece)]
        return pieces._reshaped((*before, groups * unit * shares[index], *after))

    def astype(self, dtype: DTypeLike) -> "View":
        """Returns the values rounded to `dtype`. A packed weight stays packed, and computes in it."""
        dtype = as_dtype(dtype)
        return self if dtype == self.dtype else Mapped(self, _cast(self.dtype, dtype))

    def negate_log(self) -> "View":
        """Returns `log(-x)` of negative values."""
        return Mapped(self._checked_float("negate_log"), steps.negate_log(self.dtype))

    def add(self, amount: float) -> "View":
        """Returns `x + amount`, such as the 1 that some checkpoints leave out of a norm's gain."""
        if not isinstance(amount, numbers.Real):
            raise RuleError(f"add takes a number, but got {amount!r}.")
        return Mapped(self._checked_float("add"), steps.add(self.dtype, amount))

    def load(self, layout: "Layout | None" = None, mesh: "AnyMesh | None" = None) -> Loaded:
        """Reads the view onto the devices of `mesh`, in `layout`. Each process reads only what its devices hold.

        Returns a `jax.Array`, a `FlatArray` for a flat or ragged layout, or a `PackedArray` for a packed weight.
        """
        return self.reader.load(self, layout, mesh)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Reads the values into host memory, for `np.asarray(view)`."""
        if self.format is not None:
            raise FormatError(
                f"{self} is packed, and is not made dense silently. Call sx.dequantize(view.load())."
            )
        values = self.reader.read(self)
        return values if dtype is None else values.astype(dtype)

    def resolve(self, index_map: IndexMap, after: tuple[Step, ...] = ()) -> Resolved:
        """Follows a map of this view's elements down to the views that hold them. `after` are the later steps."""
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

    def _axis(self, axis: int) -> int:
        if axis not in range(-self.ndim, self.ndim):
            raise RuleError(f"The shape {self.shape} has no axis {axis!r}.")
        return axis % self.ndim

    def _checked_float(self, step: str) -> "View":
        if self.format is not None or not is_float(self.dtype):
            raise RuleError(
                f"{step} needs dense floating-point values, but these are {self.format or self.dtype}."
            )
        return self


class Tensor(View):
    """A stored tensor under its own `key`. This class is a header alone, and its subclasses can be read.

    A source that is no file, such as an array in memory, overrides `read_box`.
    """

    __slots__ = ("key",)
    source: File | None = None  # a file that changes whenever the values do

    def __init__(self, key: str, shape: Shape, dtype: DTypeLike) -> None:
        self.key = key
        self.shape = shape
        self.dtype = np.dtype(dtype)

    @property
    def tensors(self) -> list["Tensor"]:
        return [self]

    @property
    def lossy(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in storage."""
        return self.size * self.dtype.itemsize

    @property
    def file(self) -> str | None:
        """The file that holds it, if one does."""
        return None if self.source is None else self.source.name

    @property
    def byte_range(self) -> tuple[int, int] | None:
        """Where in `file` its bytes start and stop."""
        return None

    def read_box(self, box: Box) -> np.ndarray:
        """Returns the values in `box`, and counts them in the tensor's `Meter`. Several threads may call it."""
        raise CheckpointError(f"{self.key!r} is a header without values: it can be planned from, not read.")

    def peek(self) -> np.ndarray:
        """Returns all of a small tensor that describes others. Like a header, it does not count as payload."""
        return self.read_box(Box.whole(self.shape))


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
        if self.strides is None:
            yield from self.base.resolve(index_map, after)
            return
        for part in index_map.restrided(self.shape, self.offset, self.strides):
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


_strides = functools.lru_cache(1024)(row_major_strides)
_cast = functools.cache(steps.cast)
