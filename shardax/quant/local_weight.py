"""`LocalWeight`: the codes that one device holds, in the one form that every kernel takes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shardax.quant.formats import WORD_BITS, Format, period
from shardax.quant.packed import PackedArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LocalWeight:
    """Words `[..., in * bits / 32, out]` in equal, whole groups, with their scales `[..., groups, out]`.

    The groups may be finer than the format's. Rows are in stored order, and no divisor is applied.
    """

    # Arrays, or in a kernel's call their references or block specs.
    words: Any
    scales: Any
    offsets: Any
    format: Format = dataclasses.field(metadata={"static": True})

    @property
    def inputs(self) -> int:
        """The number of rows."""
        return self.words.shape[-2] * WORD_BITS // self.format.bits

    @property
    def outputs(self) -> int:
        """The number of columns."""
        return self.words.shape[-1]

    @property
    def groups(self) -> int:
        """The number of scales in a column."""
        return self.scales.shape[-2]

    @property
    def group_size(self) -> int:
        """The number of rows that share a scale."""
        return self.inputs // self.groups

    @property
    def parts(self) -> list[Any]:
        """The words, the scales, and the offsets if there are any."""
        if self.offsets is None:
            return [self.words, self.scales]
        return [self.words, self.scales, self.offsets]

    def map(self, function: Callable[[Any], Any]) -> "LocalWeight":
        """Returns the weight with `function` applied to the words, the scales and the offsets."""
        return jax.tree.map(function, self)

    @property
    def row_grain(self) -> int:
        """The number of rows at whose multiples `rows` may cut."""
        return self.group_size if self.groups > 1 else WORD_BITS

    def rows(self, start: int | jax.Array, size: int) -> "LocalWeight":
        """Returns `size` rows from `start`. Both are multiples of `row_grain`, or the rows are the last."""
        bits = self.format.bits
        step = period(bits)
        first_word = start // step * (step * bits // WORD_BITS)
        words = _slice(self.words, first_word, size * bits // WORD_BITS, -2)
        grouped = self.scales, self.offsets
        if self.groups > 1:
            first = start // self.group_size
            count = size // self.group_size
            grouped = jax.tree.map(lambda part: _slice(part, first, count, -2), grouped)
        return LocalWeight(words, *grouped, self.format)

    def columns(self, start: int | jax.Array, size: int) -> "LocalWeight":
        """Returns `size` columns from `start`."""
        return self.map(lambda part: _slice(part, start, size, -1))


def local_weight(w: PackedArray, first_row: int | jax.Array = 0) -> LocalWeight:
    """Returns the local parts of `w`, whose words start at stored row `first_row` of the whole.

    Where the words end inside a group, the scales are those of the whole weight. The groups are then
    refined until each lies within one of the format's.
    """
    format = w.format.plain
    weight = LocalWeight(w.words, *w.format.plain_parts(w.scales, w.offsets), format)
    size = format.group_size
    if size is None or weight.groups * size == weight.inputs or weight.groups == 1:
        return weight
    finer_size = math.gcd(weight.inputs, size)
    groups = (first_row + jnp.arange(0, weight.inputs, finer_size)) // size
    scales, offsets = jax.tree.map(lambda part: part[..., groups, :], (weight.scales, weight.offsets))
    return LocalWeight(w.words, scales, offsets, format)


def _slice(part: jax.Array, start: int | jax.Array, size: int, axis: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(part, start, size, axis % part.ndim, allow_negative_indices=False)
