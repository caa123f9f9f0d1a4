"""A product over a mesh: each device multiplies the share of the weight that it holds.

    weight split by outputs   x is whole, and y is split
    weight split by inputs    x is split, and the partial products are summed in float32
    weight split by experts   each device does its experts' rows, and the results are summed

Only activations move. Rows stay split as they came, over the axes that do not split the weight.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType

from shardax.aliases import Tree
from shardax.kernels.dispatch import choose
from shardax.kernels.expert_tiles import expert_of_each_row, row_bounds
from shardax.kernels.operands import Weight
from shardax.kernels.problems import Choice, Device, Problem, device_of
from shardax.kernels.products import Product
from shardax.kernels.varying import varying_axes, varying_over
from shardax.quant.local_weight import local_weight
from shardax.quant.packed import PackedArray
from shardax.quant.splits import Names, Spec, Split, first_index, split_of, typed_spec


@dataclasses.dataclass(frozen=True)
class ProductSetup:
    """Everything that is static about a product.

    Attributes:
        transposed: Whether a dense weight is given as `[out, in]`.
        wide_result: Whether each device's result stays in float32, because it is still to be summed or divided.
        split: How the weight lies on its mesh, or None without a mesh.
        row_spec: The mesh axes that split each leading axis of `x`.
    """

    choice: Choice
    on_cpu: bool
    transposed: bool
    wide_result: bool
    split: Split | None
    row_spec: Spec

    @property
    def names(self) -> tuple[Names, Names, Names]:
        """The mesh axes that split the experts, the inputs and the outputs."""
        return _weight_axes(self.split, self.transposed)


def set_up_product(
    x: jax.Array,
    w: Weight,
    implementation: str | Choice | None,
    *,
    transposed: bool = False,
    announce: bool = True,
    other_outputs: int = 0,
) -> ProductSetup:
    """Works out each device's share of `x @ w`, and chooses its kernel.

    `other_outputs` counts the outputs of other weights that may share the launch. `announce` is as in `choose`.
    """
    split = split_of(w, x)
    device = device_of(w.words if isinstance(w, PackedArray) else w, x)
    if split is not None and isinstance(w, PackedArray):
        split.part_specs(w)  # raises if the weight cannot be cut in that way
    row_spec: Spec = ((),) * (x.ndim - 1)
    if split is not None and w.ndim == 2:
        may_take_gpu_kernel = isinstance(w, PackedArray) and device.architecture > 0
        row_spec = _row_spec(x, split, spread=may_take_gpu_kernel)
    problem = _local_problem(x, w, device, split, row_spec, transposed, other_outputs)
    choice = choose(problem, implementation, announce=announce)
    return ProductSetup(choice, device.platform == "cpu", transposed, problem.wide_result, split, row_spec)


def _local_problem(
    x: jax.Array,
    w: Weight,
    device: Device,
    split: Split | None,
    row_spec: Spec,
    transposed: bool,
    other_outputs: int,
) -> Problem:
    """Returns the sizes and the format of what one device multiplies."""

    def ways(names: Names) -> int:
        return 1 if split is None else split.ways(names)

    expert_ways, input_ways, output_ways = map(ways, _weight_axes(split, transposed))
    inputs, outputs = w.shape[-2:]
    if transposed:
        outputs, inputs = w.shape[-2:]
    experts = w.shape[0] if w.ndim == 3 else 0
    row_sizes = [size // ways(names) for size, names in zip(x.shape[:-1], row_spec, strict=True)]
    problem = Problem(
        rows=math.prod(row_sizes),
        inputs=inputs // input_ways,
        outputs=outputs // output_ways,
        dtype=x.dtype,
        device=device,
        experts=experts // expert_ways,
        other_outputs=other_outputs // output_ways,
        wide_result=expert_ways * input_ways > 1,
    )
    if not isinstance(w, PackedArray):
        return problem
    format = w.format.plain
    return dataclasses.replace(
        problem,
        format=format,
        group_size=math.gcd(problem.inputs, format.group_size or problem.inputs),
        transposed=w.transposed,
        part_dtypes=(_part_dtype(w, w.scales), _part_dtype(w, w.offsets)),
        wide_result=problem.wide_result or w.divisor is not None,
    )


def placed_product(setup: ProductSetup, x: jax.Array, w: Weight, group_sizes: jax.Array | None) -> jax.Array:
    """Returns `x @ w` as `setup` says, or with `group_sizes` the grouped product."""
    return placed_products(setup, x, [w], group_sizes)[0]


@functools.partial(jax.jit, static_argnums=0)
def placed_products(
    setup: ProductSetup,
    x: jax.Array,
    weights: list[Weight],
    group_sizes: jax.Array | None,
    bounds: jax.Array | None = None,
) -> list[jax.Array]:
    """Returns the product of `x` and each weight. Several weights must be packed, with no transpose or row order."""
    split = setup.split
    _, input_names, output_names = setup.names
    w = weights[0]

    def local(x: jax.Array, *others: Tree) -> list[jax.Array]:
        shares = list(others[: len(weights)])
        bounds_if_any = others[len(weights) :]
        return _local_products(setup, x, shares, *bounds_if_any)

    if group_sizes is not None and bounds is None:
        if split is not None:
            group_sizes = split.reshard(group_sizes, ((),))
        assert group_sizes is not None
        bounds = row_bounds(group_sizes, len(x))
    if split is None:
        return local(x, *weights, bounds)
    if isinstance(w, PackedArray) and w.order is not None:  # the permuted axis is whole on every device
        if w.transposed:
            output_names = ()
        else:
            input_names = ()
    operands: list[tuple[Tree, Spec]] = [(x, (*setup.row_spec, input_names))]
    operands += [(w, split.spec) for w in weights]
    if bounds is not None:
        operands.append((bounds, ((),)))
    # The compiler cannot split a GPU kernel, and rows can be shared out over Auto axes only by hand.
    is_gpu_kernel = setup.choice.implementation in ("pallas", "interpret")
    row_axes = set().union(*setup.row_spec)
    whole_mesh = is_gpu_kernel or not row_axes.isdisjoint(split.axes(AxisType.Auto))
    if not (whole_mesh or split.names or split.axes(AxisType.Explicit)):
        return local(*(operand for operand, _ in operands))
    ys = split.run(local, operands, (*setup.row_spec, output_names), whole_mesh=whole_mesh)
    typed_rows = typed_spec(x)[:-1]
    taken = set().union(*typed_rows)
    column_names = tuple(name for name in output_names if name not in taken)
    return [split.reshard(y, (*typed_rows, column_names)) for y in ys]


def _part_dtype(w: PackedArray, part: jax.Array | None) -> str:
    """Returns the dtype in which a kernel gets float scales or offsets. Compressed ones become float32."""
    is_compressed = w.format.plain is not w.format
    if part is None or is_compressed or not jnp.issubdtype(part.dtype, jnp.floating):
        return "float32"
    return part.dtype.name


def _weight_axes(split: Split | None, transposed: bool) -> tuple[Names, Names, Names]:
    """Returns the mesh axes that split the experts, the inputs and the outputs of a weight."""
    if split is None:
        return (), (), ()
    *leading, first, second = split.spec
    experts = leading[0] if leading else ()
    if transposed:
        return experts, second, first
    return experts, first, second


def _row_spec(x: jax.Array, split: Split, *, spread: bool) -> Spec:
    """Returns the split of the leading axes of `x`.

    A GPU kernel cannot leave Auto axes to the compiler, and no tracer shows how they split the rows.
    With `spread`, the first axis is shared out over them, which is where a batch usually lies.
    """
    spec = []
    for names in typed_spec(x)[:-1]:
        spec.append(tuple(name for name in names if name not in split.names))
    if spread and spec:
        free_axes = split.axes(AxisType.Auto) - split.names
        for name in split.mesh.axis_names:
            if name in free_axes and len(x) % split.ways((*spec[0], name)) == 0:
                spec[0] += (name,)
    return tuple(spec)


def _local_products(
    setup: ProductSetup, x: jax.Array, weights: list[Weight], bounds: jax.Array | None = None
) -> list[jax.Array]:
    """Multiplies by one device's share of each weight, and sums over the devices that share a result."""
    expert_names, input_names, _ = setup.names
    summed_axes = expert_names + input_names
    w = weights[0]
    if bounds is not None:
        experts = w.shape[0]
        bounds = lax.dynamic_slice_in_dim(bounds, first_index(expert_names, experts), experts + 1)
    x, shares, bounds = _equally_varying(x, weights, bounds)
    dtype = jnp.promote_types(x.dtype, jnp.float32) if setup.wide_result else x.dtype
    if isinstance(w, PackedArray):
        product = Product(setup.choice, setup.on_cpu, w.transposed, dtype)
        ys = _packed_products(setup, product, x.reshape(-1, x.shape[-1]), shares, bounds)
        ys = [y.reshape(*x.shape[:-1], y.shape[-1]) for y in ys]
    else:
        product = Product(setup.choice, setup.on_cpu, setup.transposed, dtype)
        ys = [product(x, share, bounds) for share in shares]

    def finish(y: jax.Array) -> jax.Array:
        if summed_axes:
            y = lax.psum(y, summed_axes)
        return y.astype(x.dtype)

    return [finish(y) for y in ys]


def _equally_varying(
    x: jax.Array, weights: list[Weight], bounds: jax.Array | None
) -> tuple[jax.Array, Tree, jax.Array | None]:
    """Inside `shard_map`, types all operands as differing between the same devices, as loops need.

    The gradient of an operand that was the same on those devices is summed over them. Those of `x` and of scales
    are summed in float32, which is more exact, and avoids a crash of XLA's CPU compiler on bfloat16.
    """
    axes = varying_axes((x, weights, bounds))

    def cast_in_float32(array: jax.Array) -> jax.Array:
        if varying_axes(array) == axes or not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        wide = array.astype(jnp.promote_types(array.dtype, jnp.float32))
        return varying_over(axes, wide).astype(array.dtype)

    x = cast_in_float32(x)
    if isinstance(weights[0], PackedArray):
        weights = jax.tree.map(cast_in_float32, weights)
    return varying_over(axes, (x, weights, bounds))


def _packed_products(
    setup: ProductSetup, product: Product, x: jax.Array, weights: list[PackedArray], bounds: jax.Array | None
) -> list[jax.Array]:
    """Multiplies by packed weights. A row order and a divisor are applied to the activations, where they cost least."""
    w = weights[0]
    _, input_names, output_names = setup.names
    # The stored rows are those along which the codes are packed.
    stored_names = output_names if w.transposed else input_names
    stored_rows = w.shape[-1] if w.transposed else w.shape[-2]
    first_row = first_index(stored_names, stored_rows)

    def for_each_row(part: jax.Array) -> jax.Array:
        if bounds is None:
            return part[None]
        return part[expert_of_each_row(bounds, len(x))]

    def divide(array: jax.Array, w: PackedArray) -> jax.Array:
        if w.divisor is None:
            return array
        return array / for_each_row(w.divisor[..., 0, :])

    order = None
    if w.order is not None:
        order = for_each_row(lax.dynamic_slice_in_dim(w.order, first_row, stored_rows, -1))

    if not w.transposed:
        ordered = x if order is None else jnp.take_along_axis(x, order, 1)
        has_divisor = any(w.divisor is not None for w in weights)
        product = dataclasses.replace(product, divided=has_divisor)
        ys = product.of_each(ordered, [local_weight(w, first_row) for w in weights], bounds)
        return list(map(divide, ys, weights))

    if w.divisor is not None:
        dtype = jnp.float32 if x.dtype == jnp.float16 else x.dtype  # float16 would underflow
        x = divide(x, w).astype(dtype)
    y = product(x, local_weight(w, first_row), bounds)
    if w.order is None:
        return [y]
    # This device's columns are scattered over the whole result, so the devices add theirs up.
    whole = jnp.zeros_like(y, jnp.float32, (len(y), w.order.shape[-1]))
    rows = jnp.arange(len(y))[:, None]
    whole = whole.at[rows, order].set(y.astype(jnp.float32), unique_indices=True)
    if stored_names:
        whole = lax.psum(whole, stored_names)
    return [whole]
