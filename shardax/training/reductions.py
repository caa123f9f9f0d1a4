"""`Mean`, `Sum` and `Max`: results that say how the parts of a batch make the whole."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.errors import TrainingError


class _Term:
    """A result that can be added to a loss and scaled. A scalar that is added counts as the mean over the parts."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left hands the operation to this

    def __add__(self, other: "Term | ArrayLike") -> "Terms":
        return Terms((*terms_of(self), *terms_of(other)))

    def __mul__(self, factor: ArrayLike) -> "Term":
        raise NotImplementedError

    def __radd__(self, other: ArrayLike) -> "Terms":
        return self + other

    def __sub__(self, other: "Term | ArrayLike") -> "Terms":
        return self + -other  # type: ignore[operator]

    def __rsub__(self, other: ArrayLike) -> "Terms":
        return -self + other

    def __rmul__(self, factor: ArrayLike) -> "Term":
        return self * factor

    def __truediv__(self, divisor: ArrayLike) -> "Term":
        return self * (1 / divisor)

    def __neg__(self) -> "Term":
        return self * -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mean(_Term):
    """The mean `total / count` over the whole batch, for a loss or a metric that sees a part of it at a time.

    Totals and counts are summed separately, so it is exact when the microbatches' counts differ:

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

    Pass the sum over the rows that your function was given. Integers and booleans give integers.
    """

    value: Any

    def __mul__(self, factor: ArrayLike) -> "Sum":
        return Sum(self.value * factor)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Max:
    """A metric that gives its largest value over the parts of a batch, entry by entry."""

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
AnyReduction = TypeVar("AnyReduction", bound=Reduction)


def is_reduction(node: object) -> bool:
    return isinstance(node, Reduction)


def terms_of(loss: _Term | ArrayLike) -> tuple[Mean | Sum, ...]:
    """Returns the means and sums that a loss adds up."""
    if isinstance(loss, Terms):
        return loss.terms
    return (loss,) if isinstance(loss, (Mean, Sum)) else (Mean(loss, None),)


def value_of(result: Tree) -> Tree:
    """Returns a tree with the value of each reduction in its place."""
    return jax.tree.map(lambda node: node.value if is_reduction(node) else node, result, is_leaf=is_reduction)


def over_parts(reduction: AnyReduction) -> AnyReduction:
    """Returns the reduction of the whole batch, from one whose arrays lead with an axis over its parts."""
    if isinstance(reduction, Terms):
        return replace(reduction, terms=tuple(map(over_parts, reduction.terms)))
    if isinstance(reduction, Max):
        return replace(reduction, value=reduction.value.max(axis=0))
    summed = jax.tree.map(lambda stacked: widened(stacked).sum(axis=0), reduction)
    if isinstance(reduction, Mean) and reduction.count is None:
        return replace(summed, count=len(reduction.total))
    return summed


def over_devices(reduction: AnyReduction, axes: tuple[str, ...]) -> AnyReduction:
    """Returns the reduction of all devices along `axes`, from this one's."""
    if isinstance(reduction, Terms):
        return replace(reduction, terms=tuple(over_devices(term, axes) for term in reduction.terms))
    if isinstance(reduction, Max):
        if not axes:
            return reduction
        # `pmax` may drop a NaN, which is what a watched maximum is there to show.
        return replace(reduction, value=jax.lax.all_gather(reduction.value, axes).max(axis=0))
    counted: Reduction = reduction
    if isinstance(reduction, Mean) and is_added_scalar(reduction):
        counted = Mean(reduction.total, 1)
    return jax.tree.map(lambda own: jax.lax.psum(widened(own), axes), counted)


def map_aux(function: Callable[[str, Tree], Tree], aux: Tree) -> Tree:
    """Applies `function` to the name, such as `aux['accuracy']`, and the value of each reduction or other leaf."""
    return jax.tree.map_with_path(
        lambda path, node: function(f"aux{jax.tree_util.keystr(path)}", node), aux, is_leaf=is_reduction
    )


def widened(array: ArrayLike) -> jax.Array:
    """Returns `array` in at least 32 bits, so that it can be summed."""
    array = jnp.asarray(array)
    narrowest = jnp.float32 if is_float(array) else jnp.int32
    return array.astype(jnp.promote_types(array.dtype, narrowest))


def is_float(array: ArrayLike) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.inexact)


def divisor(count: ArrayLike) -> jax.Array:
    """Returns `count`, or one where there was nothing to count."""
    count = jax.lax.stop_gradient(jnp.asarray(count))
    return jnp.where(count == 0, jnp.ones_like(count), count)


def loss_and_aux(result: Tree, has_aux: bool) -> tuple[Tree, Tree]:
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


def is_added_scalar(term: Mean | Sum) -> bool:
    """Returns whether a term is a bare scalar that was added to the loss, and so has no count."""
    return isinstance(term, Mean) and term.count is None


def _is_scalar_term(term: Mean | Sum) -> bool:
    if isinstance(term, Mean) and term.count is not None and not _is_scalar(term.count):
        return False
    total = term.total if isinstance(term, Mean) else term.value
    return _is_scalar(total) and (is_float(total) or isinstance(total, int))


def _is_scalar(value: object) -> bool:
    return isinstance(value, (int, float)) or getattr(value, "shape", None) == ()
