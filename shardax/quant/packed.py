"""`PackedArray`: a quantized weight, kept packed."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardax.errors import FormatError, LayoutError
from shardax.layouts.composite import Composite
from shardax.quant.formats import WORD_BITS, Format, period

_PARTS = ("words", "scales", "offsets", "order", "divisor")


@jax.tree_util.register_pytree_with_keys_class
class PackedArray(Composite):
    """A quantized weight `[..., in, out]`, or `[..., out, in]` if `transposed`, whose groups run along `in`.

    It is a pytree whose shape follows from its parts, so `scan`, `vmap` and `shard_map` may slice it.
    It never turns into a dense array by itself: use `sx.matmul` or `sx.dequantize`.

    Attributes:
        words: uint32 `[..., in * bits / 32, out]`. Each column is one little-endian bit stream.
        scales: `[..., groups, out]`.
        offsets: `[..., groups, out]`, if the format has them.
        order: int32 `[..., in]` or None. Stored row `i` is logical row `order[i]`.
        divisor: float32 `[..., 1, out]` or None. The weight is divided by it.
        format: What the codes mean.
        transposed: Whether the last two logical axes are swapped. The parts are never transposed.
    """

    def __init__(
        self,
        words: Any,
        scales: Any,
        offsets: Any = None,
        order: Any = None,
        divisor: Any = None,
        *,
        format: Format,
        dtype: DTypeLike,
        transposed: bool = False,
        sharding: NamedSharding | None = None,
    ) -> None:
        if not isinstance(format, Format):
            raise FormatError(f"Expected a format such as Affine(bits=4, group_size=64), found {format!r}.")
        format.check()
        self.words = words
        self.scales = scales
        self.offsets = offsets
        self.order = order
        self.divisor = divisor
        self.format = format
        self.transposed = bool(transposed)
        self._dtype = _float_dtype(dtype)
        self._trailing_sharding = None if sharding is None else _right_aligned(sharding, self.ndim)
        self.check()

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape."""
        *leading, words, outputs = self.words.shape
        inputs = words * WORD_BITS // self.format.bits
        return (*leading, outputs, inputs) if self.transposed else (*leading, inputs, outputs)

    @property
    def ndim(self) -> int:
        """The number of logical axes."""
        return len(self.words.shape)

    @property
    def size(self) -> int:
        """The number of logical values."""
        return int(np.prod(self.shape))

    @property
    def nbytes(self) -> int:
        """The bytes that the parts take."""
        return sum(int(np.prod(part.shape)) * part.dtype.itemsize for part in self.parts().values())

    @property
    def dtype(self) -> np.dtype:
        """The dtype that the weight computes in, and that `dequantize` gives."""
        return self._dtype

    @property
    def sharding(self) -> NamedSharding | None:
        """The split of the logical axes. Leading axes that `scan` or `vmap` took away drop out of it."""
        if self._trailing_sharding is None:
            return None
        spec = ((None,) * self.ndim + tuple(self._trailing_sharding.spec))[-self.ndim :]
        return self._trailing_sharding.update(spec=PartitionSpec(*spec))

    @property
    def mT(self) -> Self:
        """The weight with its last two axes swapped. No data moves."""
        sharding = self.sharding
        if sharding is not None:
            *leading, rows, columns = sharding.spec
            sharding = sharding.update(spec=PartitionSpec(*leading, columns, rows))
        transposed = self.with_parts(self.parts(), sharding)
        transposed.transposed = not self.transposed
        return transposed

    T = mT

    def astype(self, dtype: DTypeLike) -> Self:
        """Returns the same parts, computing in `dtype`."""
        cast = self.with_parts(self.parts(), self.sharding)
        cast._dtype = _float_dtype(dtype)
        return cast

    def parts(self) -> dict[str, Any]:
        """Returns the arrays, by name."""
        return {name: getattr(self, name) for name in _PARTS if getattr(self, name) is not None}

    def with_parts(self, parts: Mapping[str, Any], sharding: NamedSharding | None) -> Self:
        """Returns the same format over other arrays, split by `sharding`."""
        if sharding is not None:
            shape = getattr(parts["words"], "shape", None) or self.shape  # specs have no shape
            sharding = _right_aligned(sharding, len(shape))
        _, (format, dtype, transposed, _, *of_subclass) = self.tree_flatten_with_keys()
        static = (format, dtype, transposed, sharding, *of_subclass)
        return self.tree_unflatten(static, [parts.get(name) for name in _PARTS])

    def plain(self) -> "PackedArray":
        """Returns the same parts as a bare `PackedArray`, whatever layer held them."""
        children, static = PackedArray.tree_flatten_with_keys(self)
        return PackedArray.tree_unflatten(static, [part for _, part in children])

    def part_axes(self) -> dict[str, tuple[int | None, ...]]:
        """Returns, for each axis of each part, the logical axis that it follows, or None if it is never split."""
        leading = range(self.ndim - 2)
        inputs = self.ndim - 1 if self.transposed else self.ndim - 2
        outputs = self.ndim - 2 if self.transposed else self.ndim - 1
        # With a short last group, equal shares of the scales would not match equal shares of the words.
        grouped = None if self.shape[inputs] % (self.format.group_size or 1) else inputs
        axes: dict[str, tuple[int | None, ...]] = {
            "words": (*leading, inputs, outputs),
            "scales": (*leading, grouped, outputs),
            "offsets": (*leading, grouped, outputs),
            "order": (*leading, None),
            "divisor": (*leading, None, outputs),
        }
        return {name: axes[name] for name in self.parts()}

    def grain(self) -> tuple[int, ...]:
        """Returns, for each logical axis, the number of elements that no cut may separate: whole words along `in`."""
        step = period(self.format.bits)
        matrix = (1, step) if self.transposed else (step, 1)
        return (1,) * (self.ndim - 2) + matrix

    def check(self) -> None:
        """Raises `FormatError` unless the parts have the shapes and dtypes that the format gives them."""
        format = self.format
        if self.ndim < 2 or self.words.shape[-2] * WORD_BITS % format.bits:
            raise FormatError(
                f"The words of a {format} weight are [..., in * {format.bits} / 32, out], which "
                f"{tuple(self.words.shape)} is not for any `in`."
            )
        if format.has_offsets != (self.offsets is not None):
            verb = "needs" if format.has_offsets else "takes no"
            raise FormatError(f"A {format} weight {verb} offsets.")
        *leading, words, outputs = self.words.shape
        inputs = words * WORD_BITS // format.bits
        grouped = (*leading, format.groups(inputs), outputs)
        expected: dict[str, tuple[tuple[int, ...], Any]] = {
            "words": (tuple(self.words.shape), jnp.uint32),
            **{name: (grouped, kind) for name, kind in format.part_dtypes(jnp.floating).items()},
            "order": ((*leading, inputs), jnp.int32),
            "divisor": ((*leading, 1, outputs), jnp.float32),
        }
        for name, part in self.parts().items():
            shape, kind = expected[name]
            if tuple(part.shape) != shape or not jnp.issubdtype(part.dtype, kind):
                raise FormatError(
                    f"A {format} weight with {inputs} inputs and {outputs} outputs needs {name} that are "
                    f"{kind.__name__} {shape}, but has {part.dtype} {tuple(part.shape)}."
                )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, object]], tuple[Any, ...]]:
        """Returns the parts and the static fields, for JAX's pytree protocol."""
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _PARTS]
        return children, (self.format, self._dtype, self.transposed, self._trailing_sharding)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Sequence[object]) -> Self:
        """Rebuilds a weight for JAX's pytree protocol. It checks nothing, as JAX also puts specs in the leaves."""
        packed = object.__new__(cls)
        packed.words, packed.scales, packed.offsets, packed.order, packed.divisor = children
        packed.format, packed._dtype, packed.transposed, packed._trailing_sharding = static
        return packed

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A PackedArray is not made dense silently: call sx.dequantize(w) or sx.matmul(x, w).")

    def __repr__(self) -> str:
        if len(getattr(self.words, "shape", ())) < 2:
            return f"PackedArray({self.format}, {self.parts()})"
        transposed = ", transposed" if self.transposed else ""
        split = "" if self.sharding is None else f", {self.sharding.spec}"
        return f"PackedArray({self._dtype.name}{list(self.shape)}, {self.format}{transposed}{split})"


def _float_dtype(dtype: DTypeLike) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise FormatError(f"A packed weight computes in a float dtype, not {np.dtype(dtype)}.")
    return np.dtype(dtype)


def _right_aligned(sharding: NamedSharding, ndim: int) -> NamedSharding:
    """Returns `sharding` with its last entry for the last axis and no leading None, so it holds at any rank."""
    spec = tuple(sharding.spec)
    if len(spec) > ndim:
        raise LayoutError(f"{sharding.spec} names {len(spec)} axes, but the packed weight has {ndim}.")
    spec += (None,) * (ndim - len(spec))
    while spec and spec[0] is None:
        spec = spec[1:]
    return sharding.update(spec=PartitionSpec(*spec))
