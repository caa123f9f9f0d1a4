"""`PackedKernel`: a packed weight in a layer that may ask for it dense."""

from collections.abc import Sequence
from typing import Any, Self

import jax
from flax.core.meta import AxisMetadata

from shardax.errors import ShapeMismatchError
from shardax.layouts.features import Features
from shardax.layouts.trees import Leaf
from shardax.quant.dense_values import dense_kernel_of
from shardax.quant.packed import PackedArray


@jax.tree_util.register_pytree_with_keys_class
class PackedKernel(PackedArray, AxisMetadata):
    """A `PackedArray` in the place of a layer's weight. With `features`, that has more axes.

    It is one of Linen's boxes, so a Linen layer that asks for it gets the dense values in its own shape,
    and so does a function of `jax.numpy`.
    """

    @staticmethod
    def of(weight: PackedArray, features: Features | None) -> "PackedKernel":
        """Returns the parts of `weight` as a kernel."""
        children, static = PackedArray.tree_flatten_with_keys(weight)
        return PackedKernel.tree_unflatten((*static, features), [part for _, part in children])

    @property
    def mT(self) -> Self:
        if self.features is not None:
            raise ShapeMismatchError(
                f"{self} is the matrix of a kernel with more axes. Transpose the dense kernel, `variable[...]`."
            )
        return super().mT

    T = mT

    def unbox(self) -> jax.Array:
        return dense_kernel_of(self)

    __jax_array__ = unbox

    def replace_boxed(self, val: Any) -> Any:
        return val

    def add_axis(self, index: int, params: dict[object, object]) -> Self:
        return self

    def remove_axis(self, index: int, params: dict[object, object]) -> Self:
        return self

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, object]], tuple[Any, ...]]:
        children, static = super().tree_flatten_with_keys()
        return children, (*static, self.features)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Sequence[object]) -> Self:
        packed = super().tree_unflatten(static[:-1], children)
        packed.features = static[-1]
        return packed


def _is_linen_weight(leaf: Leaf) -> bool:
    if leaf.variable is not None:
        return False
    return "params" in leaf.keys or leaf.keys[-1:] in (("kernel",), ("embedding",))


def in_place_of(leaf: Leaf, weight: PackedArray, features: Features | None) -> PackedArray:
    """Returns `weight` in the form in which it takes the place of `leaf`, whose matrix has these `features`."""
    if isinstance(leaf.value, PackedArray):
        needs_kernel = isinstance(leaf.value, PackedKernel)
    else:
        needs_kernel = _is_linen_weight(leaf)
    if needs_kernel or features is not None:
        return PackedKernel.of(weight, features)
    return weight
