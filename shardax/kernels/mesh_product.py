"""A product over a mesh: each device multiplies the share of the weight that it holds.

    weight split by outputs   x is whole, and y is split
    weight split by inputs    x is split, and the partial products are summed in float32
    weight split by experts   each device does its experts' rows, and the results are summed

Only activations move. Rows stay split as they came, over the axes that do not split the weight.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType

from shardax.kernels.dispatch import choose
from shardax.kernels.expert_tiles import expert_of_each_row, row_bounds
from shardax.kernels.problems import Choice, Problem, device_of
from shardax.kernels.products import Product
from shardax.kernels.varying import varying_axes, varying_over
from shardax.quant.local_weight import local_weight
from shardax.quant.packed import PackedArray
from shardax.quant.splits import Names, Spec, Split, first_index, split_of, typed_spec


@dataclasses.dataclass(frozen=True)
class ProductSetup:
    """Everything static about a product. `transposed` says that a dense weight is given as `[out, in]`."""

    choice: Choice
    on_cpu: bool
    transposed: bool
    wide_result: bool
    split: Split | None
    row_spec: Spec

    @property
    def names(self) -> tuple[Names, Names, Names]:
        """The mesh axes that split the experts, the inputs and the outputs."""
        return _names(self.split, self.transposed)


def place(
    x: jax.Array,
    w: Any,
    implementation: str | Choice | None,
    *,
    transposed: bool = False,
    announce: bool = True,
    other_outputs: int = 0,
) -> ProductSetup:
    """Works out each device's problem, and chooses its kernel."""
    packed = isinstance(w, PackedArray)
    grouped = w.ndim == 3
    split = split_of(w, x)
    device = device_of(w.words if packed else w, x)
    if split is not None and packed:
        split.part_specs(w)
    expert_ways, input_ways, output_ways = (split.ways(n) if split else 1 for n in _names(split, transposed))
    inputs = w.shape[-1] if transposed else w.shape[-2]
    outputs = w.shape[-2] if transposed else w.shape[-1]
    inputs = inputs // input_ways
    outputs = outputs // output_ways
    problem = Problem(0, inputs, outputs, x.dtype, device, experts=grouped * w.shape[0] // expert_ways)
    if packed:
        size = math.gcd(inputs, w.format.plain.group_size or inputs)
        problem = dataclasses.replace(
            problem,
            format=w.format.plain,
            group_size=size,
            transposed=w.transposed,
            part_dtypes=_part_dtypes(w),
        )
    wide = expert_ways * input_ways > 1 or (packed and w.divisor is not None)
    row_spec: Spec = ((),) * (x.ndim - 1)
    if split is not None and not grouped:
        row_spec = _row_spec(x, split, spread=packed and device.architecture > 0)
    rows = math.prod(
        size // (split.ways(names) if split else 1) for size, names in zip(x.shape, row_spec, strict=False)
    )
    problem = dataclasses.replace(
        problem, rows=rows, other_outputs=other_outputs // output_ways, wide_result=wide
    )
    choice = choose(problem, implementation, announce=announce)
    return ProductSetup(choice, device.platform == "cpu", transposed, wide, split, row_spec)


def placed_product(setup: ProductSetup, x: jax.Array, w: Any, group_sizes: jax.Array | None) -> jax.Array:
    """Returns `x @ w` as `setup` says, or with `group_sizes` the grouped product."""
    return placed_products(setup, x, [w], group_sizes)[0]


@functools.partial(jax.jit, static_argnums=0)
def placed_products(
    setup: ProductSetup, x: jax.Array, weights: list[Any], group_sizes: jax.Array | None, bounds: Any = None
) -> list[jax.Array]:
    """Returns `placed_product` of each weight.

    If there are several, all are packed, and none is transposed or has an order.
    """
    split = setup.split
    (_, input_names, output_names) = setup.names
    w = weights[0]

    def local(x: jax.Array, *others: Any) -> list[jax.Array]:
        return _local_products(setup, x, list(others[: len(weights)]), *others[len(weights) :])

    if group_sizes is not None and bounds is None:
        bounds = row_bounds(group_sizes if split is None else split.reshard(group_sizes, ((),)), len(x))
    if split is None:
        return local(x, *weights, bounds)
    if isinstance(w, PackedArray) and w.order is not None:  # the permuted axis is whole on every device
        input_names, output_names = (input_names, ()) if w.transposed else ((), output_names)
    operands = [(x, (*setup.row_spec, input_names)), *((w, split.spec) for w in weights)]
    if bounds is not None:
        operands.append((bounds, ((),)))
    whole_mesh = setup.choice.implementation in ("pallas", "interpret") or any(
        name in split.axes(AxisType.Auto) for names in setup.row_spec for name in names
    )
    if not (whole_mesh or split.names or split.axes(AxisType.Explicit)):
        return local(*(operand for operand, _ in operands))
    ys = split.run(local, operands, (*setup.row_spec, output_names), whole_mesh=whole_mesh)
    rows = typed_spec(x)[:-1]
    taken = {name for names in rows for name in names}
    return [split.reshard(y, (*rows, tuple(name for name in output_names if name not in taken))) for y in ys]


def _part_dtypes(w: PackedArray) -> tuple[str, str]:
    """Returns the dtypes in which the kernels get float scales and offsets. Compressed ones become float32."""

    def of_part(part: jax.Array | None) -> str:
        is_float = (
            part is not None and jnp.issubdtype(part.dtype, jnp.floating) and w.format.plain is w.format
        )
        return part.dtype.name if part is not None and is_float else "float32"

    return of_part(w.scales), of_part(w.offsets)


def _names(split: Split | None, transposed: bool) -> tuple[Names, Names, Names]:
    experts, first, second = ((), (), (), *(split.spec if split else ()))[-3:]
    return (experts, second, first) if transposed else (experts, first, second)


def _row_spec(x: jax.Array, split: Split, *, spread: bool) -> Spec:
    """Returns the split of the leading axes of `x`.

    A GPU kernel cannot leave Auto axes to the compiler, and no tracer shows how they split the rows.
    With `spread`, the first axis is shared out over them, which is where a batch usually lies.
    """
    spec = [tuple(name for name in names if name not in split.names) for names in typed_spec(x)[:-1]]
    for name in split.mesh.axis_names if spread and spec else ():
        if name in split.axes(AxisType.Auto) - split.names and len(x) % split.ways((*spec[0], name)) == 0:
            spec[0] += (name,)
    return tuple(spec)


def _local_products(
    setup: ProductSetup, x: jax.Array, weights: list[Any], bounds: jax.Array | None = None
) -> list[jax.Array]:
    (expert_names, input_names, _) = setup.names
    w = weights[0]
    packed = isinstance(w, PackedArray)
    summed = expert_names + input_names
    if bounds is not None:
        bounds = lax.dynamic_slice_in_dim(bounds, first_index(expert_names, w.shape[0]), w.shape[0] + 1)
    x, weights, bounds = _equally_varying(x, weights, bounds, packed)
    dtype = jnp.promote_types(x.dtype, jnp.float32) if setup.wide_result else x.dtype
    product = Product(setup.choice, setup.on_cpu, w.transposed if packed else setup.transposed, dtype)
    if packed:
        ys = _packed_products(setup, product, x.reshape(-1, x.shape[-1]), weights, bounds)
        ys = [y.reshape(*x.shape[:-1], y.shape[-1]) for y in ys]
    else:
        ys = [product(x, w, bounds) for w in weights]
    return [(lax.psum(y, summed) if summed else y).astype(x.dtype) for y in ys]


def _equally_varying(
    x: jax.Array, weights: list[Any], bounds: jax.Array | None, packed: bool
) -> tuple[Any, ...]:
    """Inside `shard_map`, types all operands as differing between the same devices, as loops need.

    The gradient of an operand that was the same on those devices is summed over them. Those of `x` and of scales
    are summed in float32, which is more exact, and avoids a crash of XLA's CPU compiler on bfloat16.
    """
    axes = varying_axes((x, weights, bounds))

    def widely(array: jax.Array) -> jax.Array:
        if varying_axes(array) == axes or not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        return varying_over(axes, array.astype(jnp.promote_types(array.dtype, jnp.float32))).astype(
            array.dtype
        )

    return varying_over(axes, (widely(x), jax.tree.map(widely, weights) if packed else weights, bounds))


def _packed_products(
    setup: ProductSetup, product: Product, x: jax.Array, weights: list[PackedArray], bounds: jax.Array | None
) -> list[jax.Array]:
    """Applies a weight's row order and divisor to the activations, where they cost least."""
    w = weights[0]
    stored_names = setup.names[2 if w.transposed else 1]
    stored = w.shape[-1 if w.transposed else -2]
    first = first_index(stored_names, stored)

    def for_each_row(part: jax.Array) -> jax.Array:
        return part[None] if bounds is None else part[expert_of_each_row(bounds, len(x))]

    def divided(array: jax.Array, w: PackedArray) -> jax.Array:
        return array if w.divisor is None else array / for_each_row(w.divisor[..., 0, :])

    order = None if w.order is None else for_each_row(lax.dynamic_slice_in_dim(w.order, first, stored, -1))
    if not w.transposed:
        ordered = x if order is None else jnp.take_along_axis(x, order, 1)
        product = dataclasses.replace(product, divided=any(w.divisor is not None for w in weights))
        ys = product.of_each(ordered, [local_weight(w, first) for w in weights], bounds)
        return list(map(divided, ys, weights))
    if w.divisor is not None:  # float16 would underflow
        x = divided(x, w).astype(jnp.float32 if x.dtype == jnp.float16 else x.dtype)
    y = product(x, local_weight(w, first), bounds)
    if order is None:
        return [y]
    whole = jnp.zeros_like(y, jnp.float32, (len(y), w.order.shape[-1]))
    whole = whole.at[jnp.arange(len(y))[:, None], order].set(y.astype(jnp.float32), unique_indices=True)
    return [lax.psum(whole, stored_names) if stored_names else whole]
