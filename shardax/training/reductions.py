"""`Mean`, `Sum` and `Max`: results that say how the parts of a batch make the whole."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from shardax.errors import TrainingError


class _Term:
    """A result that can be added to a loss and scaled. A scalar that is added counts as the mean over the parts."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left hands the operation to this

    def __add__(self, other: "Term | ArrayLike") -> "Terms":
        return Terms((*terms_of(self), *terms_of(other)))

    def __mul__(self, factor: ArrayLike) -> Any:
        raise NotImplementedError

    def __radd__(self, other: ArrayLike) -> "Terms":
        return self + other

    def __sub__(self, other: "Term | ArrayLike") -> "Terms":
        return self + -other  # type: ignore[operator]

    def __rsub__(self, other: ArrayLike) -> "Terms":
        return -self + other

    def __rmul__(self, factor: ArrayLike) -> Any:
        return self * factor

    def __truediv__(self, divisor: ArrayLike) -> Any:
        return self * (1 / divisor)

    def __neg__(self) -> Any:
        return self * -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mean(_Term):
    """The mean `total / count` over the whole batch, for a loss or a metric that sees a part of it at a time.

    A mean of the microbatches' masked means is wrong when their counts differ. This one is right:

        return sx.Mean((losses * mask).sum(), mask.sum()) + 0.01 * penalty

    It can be scaled, and added to others and to scalars, which are averaged over the parts. The count is a
    constant for the gradient. Where it is zero in every part, the mean is zero.
    """

    total: Any
    count: Any  # None for a scalar that was added, which each part counts once

    @property
    def value(self) -> jax.Array:
        """The mean itself, for calling a loss function outside `value_and_grad`."""
        return self.total if self.count is None else self.total / divisor(self.count)

    def __mul__(self, factor: ArrayLike) -> "Mean":
        return Mean(self.total * factor, self.count)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sum(_Term):
    """A loss or a metric that is added up over the parts of a batch, such as a confusion matrix.

        return loss, {"tokens": sx.Sum(mask.sum())}

    `value` is that of the rows that the function was given. Integers and booleans give integers.
    """

    value: Any

    def __mul__(self, factor: ArrayLike) -> "Sum":
        return Sum(self.value * factor)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Max:
    """A metric whose largest value over the parts of a batch comes back, entry by entry."""

    value: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Terms(_Term):
    """The sum of some means and sums."""

    terms: tuple[Mean | Sum, ...]

    @property
    def value(self) -> jax.Array:
        """The sum itself, for calling a loss function outside `value_and_grad`."""
        return jnp.asarray(sum(term.value for term in self.terms))

    def __mul__(self, factor: ArrayLike) -> "Terms":
        return Terms(tuple(term * factor for term in self.terms))


Term: TypeAlias = Mean | Sum | Terms
Reduction: TypeAlias = Mean | Sum | Max | Terms


def is_reduction(node: object) -> bool:
    return isinstance(node, (Mean, Sum, Max, Terms))


def terms_of(loss: Any) -> tuple[Mean | Sum, ...]:
    """Returns the means and sums that a loss adds up."""
    if isinstance(loss, Terms):
        return loss.terms
    return (loss,) if isinstance(loss, (Mean, Sum)) else (Mean(loss, None),)


def value_of(result: Any) -> Any:
    """Returns a tree with the value of each reduction in its place."""
    return jax.tree.map(lambda node: node.value if is_reduction(node) else node, result, is_leaf=is_reduction)


def over_parts(reduction: Reduction) -> Reduction:
    """Returns the reduction of the whole batch, from one whose arrays lead with an axis over its parts."""
    if isinstance(reduction, Terms):
        return Terms(tuple(map(over_parts, reduction.terms)))  # type: ignore[arg-type]
    if isinstance(reduction, Max):
        return Max(reduction.value.max(axis=0))
    summed = jax.tree.map(lambda stacked: widened(stacked).sum(axis=0), reduction)
    is_scalar = isinstance(reduction, Mean) and reduction.count is None
    return Mean(summed.total, len(reduction.total)) if is_scalar else summed  # type: ignore[union-attr]


def over_devices(reduction: Reduction, axes: tuple[str, ...]) -> Reduction:
    """Returns the reduction of all devices along `axes`, from this one's."""
    if isinstance(reduction, Terms):
        return Terms(tuple(over_devices(term, axes) for term in reduction.terms))  # type: ignore[misc]
    if isinstance(reduction, Max):  # `pmax` may drop a NaN, which is what a watched maximum is there to show
        return Max(jax.lax.all_gather(reduction.value, axes).max(axis=0)) if axes else reduction
    if isinstance(reduction, Mean) and reduction.count is None:
        reduction = Mean(reduction.total, 1)
    return jax.tree.map(lambda own: jax.lax.psum(widened(own), axes), reduction)


def widened(array: ArrayLike) -> jax.Array:
    """Returns `array` in at least 32 bits, so that it can be summed."""
    array = jnp.asarray(array)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32 if is_float(array) else jnp.int32))


def is_float(array: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.inexact)


def divisor(count: ArrayLike) -> jax.Array:
    """Returns `count`, or one where there was nothing to count."""
    count = jax.lax.stop_gradient(jnp.asarray(count))
    return jnp.where(count == 0, jnp.ones_like(count), count)


def loss_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """Returns the checked loss and the auxiliary output, from what a loss function returned."""
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TrainingError(
            f"With has_aux=True the loss returns (loss, aux), but it returned {type(result).__name__}."
        )
    loss, aux = result if has_aux else (result, None)
    if not all(map(_is_scalar_term, terms_of(loss))):
        found = jax.tree.map(lambda number: f"{jnp.result_type(number)}{list(jnp.shape(number))}", loss)
        raise TrainingError(
            f"The loss must be a float scalar or sx.Mean of two scalars, but it is {found}. "
            "To return more, pass has_aux=True."
        )
    return loss, aux


def _is_scalar_term(term: Mean | Sum) -> bool:
    numbers = (
        (term.total, 1 if term.count is None else term.count) if isinstance(term, Mean) else (term.value,)
    )
    are_scalars = all(
        isinstance(number, (int, float)) or getattr(number, "shape", None) == () for number in numbers
    )
    return are_scalars and (is_float(numbers[0]) or isinstance(numbers[0], int))
