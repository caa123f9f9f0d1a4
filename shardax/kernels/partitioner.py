"""Dense experts over Auto mesh axes, where only the compiler knows how they are split.

Left to itself it would gather the weight to index it by expert. So the products are given to it as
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

from shardax.kernels.mesh_product import ProductSetup
from shardax.layouts.placement import splits_of
from shardax.quant.splits import Split

Local = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""One device's differentiable product of `(x, w, bounds)`. It is hashable."""


def needs_partitioner(setup: ProductSetup, w: Any) -> bool:
    """Returns whether `w` is a dense tracer that Auto axes may split."""
    split = setup.split
    return (
        split is not None
        and isinstance(w, jax.core.Tracer)
        and setup.choice.implementation == "xla"
        and split.axes(AxisType.Auto) == set(split.mesh.axis_names)
    )


def partitioned_product(product: Local, x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns the grouped product of `x` and the dense `w`, by `product` on each device."""
    return _differentiable(product, x, w, jnp.stack([bounds[:-1], bounds[1:]], axis=1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(product: Local, x: jax.Array, w: jax.Array, spans: jax.Array) -> jax.Array:
    return _operations(product)[0](w, spans, x).astype(x.dtype)


def _forward(product: Local, x: jax.Array, w: jax.Array, spans: jax.Array) -> Any:
    return _differentiable(product, x, w, spans), (x, w, spans)


def _backward(product: Local, kept: Any, gradient: jax.Array) -> Any:
    x, w, spans = kept
    _, for_input, for_weight = _operations(product)
    return for_input(w, spans, gradient).astype(x.dtype), for_weight(w, spans, x, gradient), None


_differentiable.defvjp(_forward, _backward)


@functools.cache
def _operations(product: Local) -> tuple[Callable[..., jax.Array], ...]:
    """Returns the product and its two gradients. Shares of the first two are summed, so they are widened."""

    def pulled_back(w: jax.Array, bounds: jax.Array, x: jax.Array, gradient: jax.Array) -> Any:
        y, pull_back = jax.vjp(lambda x, w: product(x, w, bounds), x, w)
        return pull_back(gradient.astype(y.dtype))

    def for_input(w: jax.Array, bounds: jax.Array, gradient: jax.Array) -> jax.Array:
        return widened(
            pulled_back(w, bounds, jnp.zeros((len(gradient), w.shape[1]), gradient.dtype), gradient)[0]
        )

    return (
        _operation(lambda w, bounds, x: widened(product(x, w, bounds)), ["ri"], "ro"),
        _operation(for_input, ["ro"], "ri"),
        _operation(lambda *operands: pulled_back(*operands)[1], ["ri", "ro"], "eio"),
    )


def widened(y: jax.Array) -> jax.Array:
    """Returns `y` in at least float32."""
    return y.astype(jnp.promote_types(y.dtype, jnp.float32))


def _operation(
    function: Callable[..., jax.Array], activations: list[str], result: str
) -> Callable[..., jax.Array]:
    """Returns `function(w, bounds, *activations)` as an operation on `(w, spans, *activations)` that follows `w`.

    Axes are letters: experts, inputs, outputs, rows, and `s` for an expert's first and last row.
    """
    operands = ["eio", "es", *activations]
    summed = [letter for letter in "eio" if letter not in result]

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
