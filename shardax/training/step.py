"""One step: the loss is traced as on one device, and then run and differentiated with its weights in shards."""

import functools
import warnings

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from shardax.errors import ShardaxError, ShardaxWarning
from shardax.layouts.ambient_mesh import on_mesh_as_set
from shardax.layouts.flat_array import FlatArray, PlainOrFlat
from shardax.layouts.host_memory import on_device
from shardax.layouts.placement import Splits, spec_of, splits_of
from shardax.layouts.tree_moves import constrain
from shardax.parallel.calls import auto_axes_of, with_type
from shardax.parallel.changes import with_master_weights
from shardax.parallel.roles import Roles, using_roles
from shardax.training.arguments import Arguments
from shardax.training.microbatches import in_microbatches
from shardax.training.passes import LossFunction, Outputs, Pass
from shardax.training.reductions import value_of
from shardax.training.step_options import Options


def run_step(function: LossFunction, arguments: Arguments, options: Options) -> Outputs:
    """Returns the outputs of `function` on the whole batch."""
    step = functools.partial(_on_any_mesh, function, arguments, options)
    return jax.jit(step, inline=True)(arguments.tree.arrays)


def _on_any_mesh(
    function: LossFunction, arguments: Arguments, options: Options, arrays: list[PlainOrFlat]
) -> Outputs:
    """Leaves Explicit axes to the compiler, unless the loss names them or closes over arrays that are typed by them."""
    roles = arguments.roles
    step = functools.partial(_step, function, arguments, options)
    if roles.mesh is None or not roles.mesh.explicit_axes:
        return step(arrays, split_batch=True)
    try:
        with auto_axes_of(roles.mesh):
            outputs = step(jax.tree.map(on_mesh_as_set, arrays), split_batch=True)
        return _with_types(outputs, arguments, arrays)
    except ShardaxError:
        raise
    except Exception:
        pass  # JAX raises several kinds of error for mismatched types, and the next try repeats any other error
    with jax.sharding.use_abstract_mesh(roles.mesh.abstract_mesh):
        try:
            return step(arrays, split_batch=True)
        except ShardaxError:
            raise
        except Exception:
            if not options.whole_batch:
                raise
        outputs = step(arrays, split_batch=False)
    warnings.warn(
        "Each device computes the whole batch: the loss names an Explicit mesh axis or closes over an array on one, "
        "and cannot take split rows. Pass such arrays as arguments of the loss, or use Auto axes.",
        ShardaxWarning,
        stacklevel=2,
    )
    return outputs


def _step(
    function: LossFunction,
    arguments: Arguments,
    options: Options,
    arrays: list[PlainOrFlat],
    split_batch: bool,
) -> Outputs:
    def placed(position: int, array: jax.Array) -> jax.Array:
        splits = arguments.batch[position] if split_batch else ((),) * array.ndim
        return _split(array, splits, arguments.roles)

    with using_roles(arguments.roles):
        whole = Pass(function, arguments, options, arrays, placed)
        outputs = whole.run_whole() if options.microbatches == 1 else in_microbatches(whole)
    loss, aux, grads, changes = outputs
    if options.gather_dtype is not None:
        changes = with_master_weights(changes, arguments.tree.tree(arrays), options.gather_dtype)
    trained = [arrays[position] for position in arguments.trained]
    grads = [_like_weight(grad, weight) for grad, weight in zip(grads, trained, strict=False)]
    return Outputs(value_of(loss), value_of(aux), grads, changes)


def _split(array: jax.Array, splits: Splits, roles: Roles) -> jax.Array:
    """Asks for a batch array in its `splits`. On Auto axes the compiler chooses for its other axes."""
    if roles.mesh is None:
        return array
    mesh = roles.mesh_as_set
    divides = [size % roles.devices(axes) == 0 for size, axes in zip(array.shape, splits, strict=True)]
    even = tuple(axes if fits else () for axes, fits in zip(splits, divides, strict=True))
    if mesh.explicit_axes:
        return with_type(array, mesh, even)
    if not all(divides):
        # Otherwise the compiler may split the argument over a part of a mesh axis, which JAX cannot name.
        array = jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec_of(even)))
    spec = PartitionSpec(*(axes or PartitionSpec.UNCONSTRAINED for axes in splits))
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec)) if any(splits) else array


def _like_weight(grad: jax.Array, weight: PlainOrFlat) -> jax.Array:
    """Returns a gradient's buffer with the dtype and the sharding of its weight's."""
    grad = grad.astype(weight.dtype)
    if isinstance(weight, FlatArray):
        placement = weight.placement
        assert placement.mesh is not None
        return constrain(grad, NamedSharding(placement.mesh, spec_of(placement.buffer_splits)))
    mesh = jax.typeof(weight).sharding.mesh
    if mesh.size > 1 and mesh.are_all_axes_auto:
        # The type hides the weight's split. The compiler splits the operands of a select alike, and then drops it.
        return jnp.where(True, grad, on_device(weight))
    return grad


def _with_types(outputs: Outputs, arguments: Arguments, arrays: list[PlainOrFlat]) -> Outputs:
    """Returns outputs that were computed on Auto axes with the types of the Explicit mesh."""
    roles = arguments.roles
    rows = next((arguments.leaf(position).shape[0] for position in arguments.batch), None)

    def typed_aux(array: jax.Array) -> jax.Array:
        has_rows = jnp.shape(array)[:1] == (rows,) and len(array) % roles.devices(roles.rows) == 0
        return with_type(array, roles.mesh, (roles.rows,) if has_rows else ())

    def typed_grad(grad: jax.Array, position: int) -> jax.Array:
        weight = arrays[position]
        if isinstance(weight, FlatArray):
            return with_type(grad, roles.mesh, weight.placement.buffer_splits)
        splits = splits_of(jax.typeof(weight).sharding.spec, grad.ndim)
        return with_type(grad, roles.mesh, splits)

    return Outputs(
        with_type(outputs.loss, roles.mesh),
        jax.tree.map(typed_aux, outputs.aux),
        list(map(typed_grad, outputs.grads, arguments.trained)),
        jax.tree.map(lambda array: with_type(array, roles.mesh), outputs.changes),
    )
