"""Dense experts over Auto mesh axes, where only the compiler knows how they are split.

Left to itself it would gather the weight to index it by expert. So the products are given to it as
custom operations, and it calls back with the weight's sharding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding

from shardax.kernels.mesh_product import ProductSetup
from shardax.layouts.placement import splits_of
from shardax.quant.splits import Split

LocalProduct = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""One device's differentiable product of `(x, w, bounds)`. It is hashable."""
_Residuals = tuple[jax.Array, jax.Array, jax.Array]


class _Operations(NamedTuple):
    """The product and its two gradients, as operations that follow the weight's sharding."""

    forward: Callable[..., jax.Array]
    input_gradient: Callable[..., jax.Array]
    weight_gradient: Callable[..., jax.Array]


def needs_partitioner(setup: ProductSetup, w: object) -> bool:
    """Returns whether `w` is a dense tracer that Auto axes may split."""
    split = setup.split
    return (
        split is not None
        and isinstance(w, jax.core.Tracer)
        and setup.choice.implementation == "xla"
        and split.axes(AxisType.Auto) == set(split.mesh.axis_names)
    )


def partitioned_product(product: LocalProduct, x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
    """Returns the grouped product of `x` and the dense `w`, by `product` on each device."""
    # Unlike the bounds, a start and a stop for each expert can be split together with the experts.
    spans = jnp.stack([bounds[:-1], bounds[1:]], axis=1)
    return _differentiable(product, x, w, spans)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(product: LocalProduct, x: jax.Array, w: jax.Array, spans: jax.Array) -> jax.Array:
    return _operations(product).forward(w, spans, x).astype(x.dtype)


def _forward(
    product: LocalProduct, x: jax.Array, w: jax.Array, spans: jax.Array
) -> tuple[jax.Array, _Residuals]:
    return _differentiable(product, x, w, spans), (x, w, spans)


def _backward(
    product: LocalProduct, residuals: _Residuals, gradient: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    x, w, spans = residuals
    operations = _operations(product)
    d_x = operations.input_gradient(w, spans, gradient).astype(x.dtype)
    d_w = operations.weight_gradient(w, spans, x, gradient)
    return d_x, d_w, None


_differentiable.defvjp(_forward, _backward)


@functools.cache
def _operations(product: LocalProduct) -> _Operations:
    """Returns the operations for `product`. The first two are summed over devices, so they give float32."""

    def gradients(
        w: jax.Array, bounds: jax.Array, x: jax.Array, gradient: jax.Array
    ) -> tuple[jax.Array, ...]:
        y, pull_back = jax.vjp(lambda x, w: product(x, w, bounds), x, w)
        return pull_back(gradient.astype(y.dtype))

    def forward(w: jax.Array, bounds: jax.Array, x: jax.Array) -> jax.Array:
        return widened(product(x, w, bounds))

    def input_gradient(w: jax.Array, bounds: jax.Array, gradient: jax.Array) -> jax.Array:
        any_x = jnp.zeros((len(gradient), w.shape[1]), gradient.dtype)  # the product is linear in x
        d_x, _ = gradients(w, bounds, any_x, gradient)
        return widened(d_x)

    def weight_gradient(w: jax.Array, bounds: jax.Array, x: jax.Array, gradient: jax.Array) -> jax.Array:
        _, d_w = gradients(w, bounds, x, gradient)
        return d_w

    return _Operations(
        _operation(forward, ["ri"], "ro"),
        _operation(input_gradient, ["ro"], "ri"),
        _operation(weight_gradient, ["ri", "ro"], "eio"),
    )


def widened(y: jax.Array) -> jax.Array:
    """Returns `y` in at least float32."""
    return y.astype(jnp.promote_types(y.dtype, jnp.float32))


def _operation(
    function: Callable[..., jax.Array], activations: list[str], result: str
) -> Callable[..., jax.Array]:
    """Returns `function(w, bounds, *activations)` as an operation on `(w, spans, *activations)` that follows `w`.

    Axes are letters: `e` for experts, `i` inputs, `o` outputs, `r` rows, and `s` an expert's start and stop.
    """
    operands = ["eio", "es", *activations]
    summed = [letter for letter in "eio" if letter not in result]

    def whole(w: jax.Array, spans: jax.Array, *arrays: jax.Array) -> jax.Array:
        bounds = jnp.append(spans[:, 0], spans[-1, 1])
        return function(w, bounds, *arrays)

    def partition(
        mesh: Mesh, arguments: Sequence[jax.ShapeDtypeStruct], _: object
    ) -> tuple[Mesh, Callable[..., jax.Array], NamedSharding, tuple[NamedSharding, ...]]:
        weight = arguments[0]
        split = Split(mesh, splits_of(weight.sharding.spec, 3))
        mesh_axes = {}
        for letter, names, size in zip("eio", split.spec, weight.shape, strict=True):
            if size % split.ways(names) == 0:
                mesh_axes[letter] = names
        summed_axes: tuple[str, ...] = ()
        for letter in summed:
            summed_axes += mesh_axes.get(letter, ())

        def local(*arrays: jax.Array) -> jax.Array:
            y = whole(*arrays)
            return lax.psum(y, summed_axes) if summed_axes else y

        def sharding_of(letters: str) -> NamedSharding:
            return split.sharding(tuple(mesh_axes.get(letter, ()) for letter in letters))

        return mesh, local, sharding_of(result), tuple(map(sharding_of, operands))

    operand_rules = ", ".join(" ".join(letters) for letters in operands)
    operation = custom_partitioning(whole)
    operation.def_partition(
        partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        sharding_rule=f"{operand_rules} -> {' '.join(result)}",
        reduction_factors=tuple(summed),
        need_replication_factors=("s", "r"),
    )
    return operation
