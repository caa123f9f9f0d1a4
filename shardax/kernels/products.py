"""One device's product by the chosen kernel, and its gradient."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from shardax.aliases import Tree
from shardax.kernels.expert_tiles import expert_of_each_row, only_routed
from shardax.kernels.mosaic.launcher import launch
from shardax.kernels.platforms import on_platform
from shardax.kernels.problems import Choice
from shardax.kernels.scale_gradients import scale_gradients
from shardax.kernels.xla.accelerator import panel_product, row_by_row_product
from shardax.kernels.xla.blocked import blocked_product
from shardax.kernels.xla.dense import dense_product
from shardax.kernels.xla.expert_loop import looped_outer_product, looped_product
from shardax.kernels.xla.fused import fused_product
from shardax.kernels.xla.fused_experts import fused_grouped_product
from shardax.quant.local_weight import LocalWeight
from shardax.quant.values import values

_BLOCKED = Choice("xla", "blocked")

_PackedResiduals = tuple[jax.Array, list[LocalWeight], jax.Array | None]
_DenseResiduals = tuple[jax.Array, jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Product:
    """How to compute `x @ w`, or `x @ w.T` if `transposed`, into `dtype`.

    `divided` says that the result still lacks a divisor, so its gradient may be too small for float16.
    """

    choice: Choice
    on_cpu: bool
    transposed: bool
    dtype: np.dtype
    divided: bool = False

    def __call__(
        self, x: jax.Array, w: LocalWeight | jax.Array, bounds: jax.Array | None = None
    ) -> jax.Array:
        """Multiplies `x` `[rows, in]` by `w`. With `bounds`, expert `e` takes rows `bounds[e]` to `bounds[e + 1]`."""
        if isinstance(w, LocalWeight):
            return self.of_each(x, [w], bounds)[0]
        if bounds is None or self.choice.implementation == "reference":
            return self.forward(x, w, bounds)
        return _with_dense_experts(self, x, w, bounds)

    def of_each(self, x: jax.Array, weights: list[LocalWeight], bounds: jax.Array | None) -> list[jax.Array]:
        """Returns the products with several packed weights, in one launch if the kernel can."""
        return _with_packed_weights(self, x, weights, bounds)

    def adjoint(self, dtype: np.dtype) -> "Product":
        """Returns the product that takes a gradient back to the input."""
        choice = self.choice if self.choice.implementation == "reference" else _BLOCKED
        return Product(choice, self.on_cpu, not self.transposed, dtype)

    def forward(self, x: jax.Array, w: LocalWeight | jax.Array, bounds: jax.Array | None) -> jax.Array:
        """Returns the product in XLA, with no rule for its gradient."""
        if self.choice.implementation == "reference":
            return _reference(x, w, bounds, self.transposed).astype(self.dtype)
        return self._in_xla(x, w, bounds)

    def forward_each(
        self, x: jax.Array, weights: list[LocalWeight], bounds: jax.Array | None
    ) -> list[jax.Array]:
        """Returns the products with several packed weights, with no rule for their gradient."""
        if self.choice.implementation in ("reference", "xla"):
            return [self.forward(x, w, bounds) for w in weights]
        on_gpu = functools.partial(launch, self.choice, dtype=self.dtype)
        if self.choice.implementation == "interpret":
            return on_gpu(x, weights, bounds)
        elsewhere = dataclasses.replace(self, choice=_BLOCKED, on_cpu=True)
        return on_platform("cuda", on_gpu, elsewhere.forward_each, x, weights, bounds)

    def _in_xla(self, x: jax.Array, w: LocalWeight | jax.Array, bounds: jax.Array | None) -> jax.Array:
        if self.choice.kernel == "fused":
            assert not self.transposed
            if not self.on_cpu and isinstance(w, LocalWeight):
                return row_by_row_product(x, w, bounds).astype(self.dtype)
            if bounds is not None:
                return fused_grouped_product(x, w, bounds).astype(self.dtype)
            assert isinstance(w, LocalWeight)
            return fused_product(x, w).astype(self.dtype)

        def product(x: jax.Array, w: LocalWeight | jax.Array) -> jax.Array:
            if not isinstance(w, LocalWeight):
                return dense_product(x, w, transposed=self.transposed, on_cpu=self.on_cpu, dtype=self.dtype)
            if self.on_cpu:
                return blocked_product(x, w, transposed=self.transposed).astype(self.dtype)
            return panel_product(x, w, transposed=self.transposed, dtype=self.dtype)

        if bounds is None:
            return product(x, w)
        return looped_product(product, x, w, bounds, on_cpu=self.on_cpu)


def _reference(
    x: jax.Array, w: LocalWeight | jax.Array, bounds: jax.Array | None, transposed: bool
) -> jax.Array:
    """Dequantizes the weight, and multiplies at full precision. Every row is multiplied by every expert."""
    dense = values(w) if isinstance(w, LocalWeight) else w
    wide = jnp.result_type(x.dtype, dense.dtype, jnp.float32)
    x = x.astype(wide)
    if transposed:
        dense = dense.mT
    y = jnp.matmul(x, dense.astype(wide), precision="highest")
    if bounds is None:
        return y
    experts = expert_of_each_row(bounds, len(x))
    return only_routed(y[experts, jnp.arange(len(x))], bounds)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_packed_weights(
    product: Product, x: jax.Array, weights: list[LocalWeight], bounds: jax.Array | None
) -> list[jax.Array]:
    return product.forward_each(x, weights, bounds)


def _packed_forward(product: Product, *primals: Tree) -> tuple[list[jax.Array], _PackedResiduals]:
    x, weights, bounds = custom_vjp_primal_tree_values(primals)
    weights_train = any(part.perturbed for part in jax.tree.leaves(primals[1]))
    # Only the gradient of the scales needs x. JAX remembers one structure of residuals for all ways of
    # differentiating a traced call, so for frozen weights x is kept too, but without any rows.
    saved_x = jnp.copy(x) if weights_train else x[:0]
    return _with_packed_weights(product, x, weights, bounds), (saved_x, weights, bounds)


def _packed_backward(
    product: Product, residuals: _PackedResiduals, gradients: list[jax.Array | SymbolicZero]
) -> tuple[jax.Array | None, list[LocalWeight | None], None]:
    """Returns the gradients of `x` and of the weights, which were kept packed and are decoded again."""
    x, weights, bounds = residuals
    weights_train = len(x) > 0
    adjoint = product.adjoint(x.dtype)
    dtype = x.dtype
    if product.divided and x.dtype == jnp.float16:
        dtype = product.dtype
    d_x_terms = []
    d_weights: list[LocalWeight | None] = []
    for gradient, w in zip(gradients, weights, strict=True):
        if isinstance(gradient, SymbolicZero):
            d_weights.append(None)
            continue
        d_y = gradient.astype(dtype)
        d_x_terms.append(adjoint(d_y, w, bounds))
        if not weights_train:
            d_weights.append(None)
        elif product.transposed:
            d_weights.append(scale_gradients(w, d_y, x, bounds, on_cpu=product.on_cpu))
        else:
            d_weights.append(scale_gradients(w, x, d_y, bounds, on_cpu=product.on_cpu))
    d_x = functools.reduce(jnp.add, d_x_terms) if d_x_terms else None
    return d_x, d_weights, None


_with_packed_weights.defvjp(_packed_forward, _packed_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_dense_experts(product: Product, x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
    return product.forward(x, w, bounds)


def _dense_forward(
    product: Product, x: jax.Array, w: jax.Array, bounds: jax.Array
) -> tuple[jax.Array, _DenseResiduals]:
    return product.forward(x, w, bounds), (x, w, bounds)


def _dense_backward(
    product: Product, residuals: _DenseResiduals, gradient: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    x, w, bounds = residuals
    gradient = gradient.astype(x.dtype)
    d_w = looped_outer_product(x, gradient, bounds, fixed_length=not product.on_cpu).astype(w.dtype)
    d_x = product.adjoint(x.dtype).forward(gradient, w, bounds)
    return d_x, d_w, None


_with_dense_experts.defvjp(_dense_forward, _dense_backward)
