"""Dense experts over Auto mesh axes, where only the compiler knows how they are split.

Left to itself it would gather the weight for the loop over experts. So the loops are given to it as
custom operations, and it calls back with the weight's sharding.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType

from shardax.kernels.expert_tiles import row_bounds
from shardax.kernels.mesh_product import ProductSetup
from shardax.kernels.products import Product
from shardax.kernels.xla.expert_loop import looped_outer_product
from shardax.layouts.placement import splits_of
from shardax.quant.splits import Split


def needs_partitioner(setup: ProductSetup, w: Any) -> bool:
    """Whether `w` is a dense tracer that Auto axes may split."""
    split = setup.split
    return (
        split is not None
        and isinstance(w, jax.core.Tracer)
        and setup.choice.implementation == "xla"
        and split.axes(AxisType.Auto) == set(split.mesh.axis_names)
    )


def partitioned_product(setup: ProductSetup, x: jax.Array, w: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """The grouped product of `x` and the dense `w`."""
    product = Product(setup.choice, setup.on_cpu, False, jnp.promote_types(x.dtype, jnp.float32))
    bounds = row_bounds(group_sizes, len(x))
    return _differentiable(product, x, w, jnp.stack([bounds[:-1], bounds[1:]], axis=1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(product: Product, x: jax.Array, w: jax.Array, spans: jax.Array) -> jax.Array:
    return _rows_times_experts(product)(w, spans, x).astype(x.dtype)


def _forward(product: Product, x: jax.Array, w: jax.Array, spans: jax.Array) -> Any:
    return _differentiable(product, x, w, spans), (x, w, spans)


def _backward(product: Product, kept: Any, gradient: jax.Array) -> Any:
    x, w, spans = kept
    for_input = _rows_times_experts(product.adjoint(product.dtype))(w, spans, gradient)
    return for_input.astype(x.dtype), _weight_gradient()(w, spans, x, gradient), None


_differentiable.defvjp(_forward, _backward)


@functools.cache
def _rows_times_experts(product: Product) -> Callable[..., jax.Array]:
    operand, result = ("ro", "ri") if product.transposed else ("ri", "ro")
    return _operation(lambda w, bounds, x: product.forward(x, w, bounds), [operand], result)


@functools.cache
def _weight_gradient() -> Callable[..., jax.Array]:
    return _operation(
        lambda w, bounds, x, g: looped_outer_product(x, g, bounds).astype(w.dtype), ["ri", "ro"], "eio"
    )


def _operation(
    function: Callable[..., jax.Array], activations: list[str], result: str
) -> Callable[..., jax.Array]:
    """`function(w, bounds, *activations)` as an operation on `(w, spans, *activations)` that follows `w`.

    Axes are letters: experts, inputs, outputs, rows, and `s` for an expert's first and last row.
    """
    operands, summed = ["eio", "es", *activations], [letter for letter in "eio" if letter not in result]

    def whole(w: jax.Array, spans: jax.Array, *arrays: jax.Array) -> jax.Array:
        return function(w, jnp.append(spans[:, 0], spans[-1, 1]), *arrays)

    def partition(mesh: Any, arguments: Any, _: Any) -> Any:
        weight = arguments[0]
        split = Split(mesh, splits_of(weight.sharding.spec, 3))
        shares = zip("eio", split.spec, weight.shape, strict=True)
        names = {letter: axes for letter, axes, size in shares if size % split.ways(axes) == 0}
        over = tuple(name for letter in summed for name in names.get(letter, ()))

        def local(*arrays: jax.Array) -> jax.Array:
            return lax.psum(whole(*arrays), over) if over else whole(*arrays)

        *inputs, output = (
            split.sharding(tuple(names.get(a, ()) for a in axes)) for axes in (*operands, result)
        )
        return mesh, local, output, tuple(inputs)

    operation = custom_partitioning(whole)
    operation.def_partition(
        partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        sharding_rule=f"{', '.join(map(' '.join, operands))} -> {' '.join(result)}",
        reduction_factors=tuple(summed),
        need_replication_factors=("s", "r"),
    )
    return operation
