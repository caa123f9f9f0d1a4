"""One device's product by the chosen kernel, and its gradient."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from shardax.kernels.expert_tiles import expert_of_each_row, only_routed
from shardax.kernels.mosaic.launcher import launch
from shardax.kernels.platforms import on_platform
from shardax.kernels.problems import Choice
from shardax.kernels.scale_gradients import scale_gradients
from shardax.kernels.xla.accelerator import panel_product, reduced_product
from shardax.kernels.xla.blocked import blocked_product
from shardax.kernels.xla.dense import dense_product
from shardax.kernels.xla.expert_loop import looped_outer_product, looped_product
from shardax.kernels.xla.fused import fused_product
from shardax.kernels.xla.fused_experts import fused_grouped_product
from shardax.quant.local_weight import LocalWeight
from shardax.quant.values import values

_BLOCKED = Choice("xla", "blocked")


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
        """`x` is `[rows, in]`. With `bounds`, expert `e` of `w` takes rows `bounds[e]` to `bounds[e + 1]`."""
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

    def forward(self, x: jax.Array, w: Any, bounds: jax.Array | None) -> jax.Array:
        """Returns the product in XLA, with no rule for its gradient."""
        if self.choice.implementation == "reference":
            return _reference(x, w, bounds, self.transposed).astype(self.dtype)
        return self._in_xla(x, w, bounds)

    def forward_each(
        self, x: jax.Array, weights: list[LocalWeight], bounds: jax.Array | None
    ) -> list[jax.Array]:
        """Returns `of_each`, with no rule for its gradient."""
        if self.choice.implementation in ("reference", "xla"):
            return [self.forward(x, w, bounds) for w in weights]
        on_gpu = functools.partial(launch, self.choice, dtype=self.dtype)
        if self.choice.implementation == "interpret":
            return on_gpu(x, weights, bounds)
        elsewhere = dataclasses.replace(self, choice=_BLOCKED, on_cpu=True)
        return on_platform("cuda", on_gpu, elsewhere.forward_each, x, weights, bounds)

    def _in_xla(self, x: jax.Array, w: Any, bounds: jax.Array | None) -> jax.Array:
        if self.choice.kernel == "fused":
            assert not self.transposed
            if not self.on_cpu and isinstance(w, LocalWeight):
                return reduced_product(x, w, bounds).astype(self.dtype)
            y = fused_product(x, w) if bounds is None else fused_grouped_product(x, w, bounds)
            return y.astype(self.dtype)

        def product(x: jax.Array, w: Any) -> jax.Array:
            if not isinstance(w, LocalWeight):
                return dense_product(x, w, transposed=self.transposed, on_cpu=self.on_cpu, dtype=self.dtype)
            if self.on_cpu:
                return blocked_product(x, w, transposed=self.transposed).astype(self.dtype)
            return panel_product(x, w, transposed=self.transposed, dtype=self.dtype)

        return product(x, w) if bounds is None else looped_product(product, x, w, bounds, on_cpu=self.on_cpu)


def _reference(
    x: jax.Array, w: LocalWeight | jax.Array, bounds: jax.Array | None, transposed: bool
) -> jax.Array:
    """Dequantize, then multiply at full precision; every row meets every expert."""
    dense = values(w) if isinstance(w, LocalWeight) else w
    wide = jnp.result_type(x.dtype, dense.dtype, jnp.float32)
    y = jnp.matmul(x.astype(wide), (dense.mT if transposed else dense).astype(wide), precision="highest")
    if bounds is None:
        return y
    return only_routed(y[expert_of_each_row(bounds, len(x)), jnp.arange(len(x))], bounds)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_packed_weights(
    product: Product, x: jax.Array, weights: list[LocalWeight], bounds: jax.Array | None
) -> list[jax.Array]:
    return product.forward_each(x, weights, bounds)


def _packed_forward(product: Product, *primals: Any) -> Any:
    x, weights, bounds = custom_vjp_primal_tree_values(primals)
    trains = any(part.perturbed for part in jax.tree.leaves(primals[1]))
    # A weight is kept packed, and decoded again on the way back. JAX remembers one structure of what is kept for
    # all ways of differentiating a traced call, so the rows that a frozen weight does not need are kept as none.
    kept = jnp.copy(x) if trains else x[:0], weights, bounds
    return _with_packed_weights(product, x, weights, bounds), kept


def _packed_backward(product: Product, kept: Any, gradients: list[Any]) -> Any:
    x, weights, bounds = kept
    adjoint = product.adjoint(x.dtype)
    dtype = product.dtype if product.divided and x.dtype == jnp.float16 else x.dtype
    shares = []
    of_weights: list[LocalWeight | None] = []
    for gradient, w in zip(gradients, weights, strict=True):
        of_weights.append(None)
        if isinstance(gradient, SymbolicZero):
            continue
        gradient = gradient.astype(dtype)
        shares.append(adjoint(gradient, w, bounds))
        if len(x):
            sides = (gradient, x) if product.transposed else (x, gradient)
            of_weights[-1] = scale_gradients(w, *sides, bounds)
    return functools.reduce(jnp.add, shares) if shares else None, of_weights, None


_with_packed_weights.defvjp(_packed_forward, _packed_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_dense_experts(product: Product, x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
    return product.forward(x, w, bounds)


def _dense_forward(product: Product, x: jax.Array, w: jax.Array, bounds: jax.Array) -> Any:
    return product.forward(x, w, bounds), (x, w, bounds)


def _dense_backward(product: Product, kept: Any, gradient: jax.Array) -> Any:
    x, w, bounds = kept
    gradient = gradient.astype(x.dtype)
    for_weight = looped_outer_product(x, gradient, bounds).astype(w.dtype)
    return product.adjoint(x.dtype).forward(gradient, w, bounds), for_weight, None


_with_dense_experts.defvjp(_dense_forward, _dense_backward)
