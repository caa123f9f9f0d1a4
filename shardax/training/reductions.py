"""`Mean`, `Sum` and `Max`: results that say how the parts of a batch make the whole."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mean:
    """The mean `total / count` over all devices, as a loss or an auxiliary output.

    A mean of the devices' masked means is wrong when their counts differ. This one is right:

        return sx.Mean((losses * mask).sum(), mask.sum())

    The count is a constant for the gradient. Where it is zero on every device, the mean is zero.
    """

    total: Any
    count: Any

    @property
    def value(self) -> jax.Array:
        """The mean itself, for calling a loss function outside `value_and_grad`."""
        return self.total / divisor(self.count)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sum:
    """An auxiliary output that is added up over devices and microbatches, such as a confusion matrix.

        return loss, {"tokens": sx.Sum(mask.sum())}

    `value` is that of the rows that the function was given. Integers and booleans give integers.
    """

    value: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Max:
    """An auxiliary output whose largest value over devices and microbatches comes back, entry by entry."""

    value: Any


def divisor(count: Any) -> jax.Array:
    """`count`, or one where there was nothing to count."""
    count = jax.lax.stop_gradient(jnp.asarray(count))
    return jnp.where(count == 0, jnp.ones_like(count), count)
