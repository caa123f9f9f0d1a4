"""`value_and_grad` for a model whose parameters are in flat or ragged shards."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardax.errors import TrainingError
from shardax.layouts.flat_array import FlatArray, buffer_of
from shardax.layouts.placement import spec_of, splits_of
from shardax.layouts.targets import parts_of
from shardax.layouts.trees import flatten
from shardax.training.arguments import Arguments, BatchSpec, sort_arguments
from shardax.training.device_step import DeviceStep, Inputs, Outputs
from shardax.training.known_layouts import remember_layouts
from shardax.training.weight_shards import constrained_like, stored_like

_REPLICATED = PartitionSpec()


def value_and_grad(
    loss_fn: Callable[..., Any],
    has_aux: bool = False,
    wrt: Any = nnx.Param,
    *,
    batch_spec: BatchSpec | None = None,
    gather_dtype: DTypeLike | None = None,
    microbatches: int = 1,
) -> Callable[..., tuple[Any, Any]]:
    """Like `nnx.value_and_grad`, for a sharded model. The result is one device's on the whole batch.

        loss, grads = sx.value_and_grad(loss_fn)(model, batch)

    Weights are gathered for the forward pass and again for the backward pass, and each gradient
    comes back in the layout of its parameter. Call it under `jit`.

    An optimizer that looks at shapes, such as adafactor, muon or a decay mask by `ndim`, silently
    computes something else on flat gradients. Wrap it in `sx.optimizer`.

    Args:
        loss_fn: Takes an ordinary model and its device's rows of the other arguments. It returns a
            scalar, in which case devices weigh equally, or an `sx.Mean`. It may reduce over the
            batch with `jax.lax.psum` and the batch's mesh axes. PRNG keys, in the model or among
            the arguments, differ on each device. RNG counters and statistics advance. What it
            closes over is the same on all devices, so pass the batch and the keys as arguments.
        has_aux: Whether it returns `(loss, aux)`. In `aux`, an `sx.Mean` or a float scalar is
            averaged, an array with an entry for each row is concatenated, and what is equal on all
            devices is returned as it is.
        wrt: An NNX filter for what gets a gradient. In a plain pytree the other leaves get None.
        batch_spec: How the batch is split: one spec, or one for each argument after the model. By
            default rows are split over every mesh axis that does no tensor parallelism. A model
            without flat parameters by default sees the whole batch, and the compiler splits it.
        gather_dtype: The dtype in which weights are sent and used, such as bfloat16. Gradients are
            reduced in the parameters' own dtype.
        microbatches: Into how many parts each device cuts its rows, to accumulate their gradients.

    Raises:
        TrainingError: if the batch does not divide, or devices would disagree on a result.
    """
    if type(microbatches) is not int or microbatches < 1:
        raise TrainingError(f"microbatches must be a positive integer, but is {microbatches!r}.")
    if gather_dtype is not None and not _is_float(gather_dtype):
        raise TrainingError(
            f"gather_dtype must be a float dtype such as jnp.bfloat16, but is {gather_dtype!r}."
        )
    specs = (
        batch_spec
        if isinstance(batch_spec, (tuple, list)) and not isinstance(batch_spec, PartitionSpec)
        else [batch_spec]
    )
    if batch_spec is not None and not all(isinstance(spec, PartitionSpec) for spec in specs):
        raise TrainingError(
            f"batch_spec must be a PartitionSpec or one for each argument, but is {batch_spec!r}."
        )

    @functools.wraps(loss_fn)
    def differentiated(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        arguments = sort_arguments(model, args, kwargs, wrt, batch_spec, microbatches)
        remember_layouts(arguments.leaves[index].value for index in arguments.trained)
        step = DeviceStep(loss_fn, arguments, has_aux, gather_dtype, microbatches)
        outputs = jax.jit(functools.partial(_on_all_devices, step), inline=True)(_inputs(arguments))
        for index, value in outputs.state.items():
            arguments.leaves[index].variable.set_raw_value(value)  # type: ignore[union-attr]
        grads = _gradient_tree(model, outputs.grads)
        if not has_aux:
            return outputs.loss, grads
        either = lambda even, rows: rows if even is None else even  # noqa: E731
        aux = jax.tree.map(either, outputs.even_aux, outputs.row_aux, is_leaf=lambda node: node is None)
        return (outputs.loss, aux), grads

    return differentiated


def _is_float(dtype: Any) -> bool:
    try:
        return jnp.issubdtype(dtype, jnp.floating)
    except TypeError:
        return False


def _inputs(arguments: Arguments) -> Inputs:
    def buffers(indices: list[int]) -> dict[int, dict[str, Any]]:
        parts = {index: parts_of(arguments.leaves[index].value) for index in indices}
        return {
            index: {name: buffer_of(part) for name, part in held.items()} for index, held in parts.items()
        }

    weights = map(buffers, (arguments.trained, arguments.frozen, arguments.state))
    others = (arguments.keys, arguments.shared, arguments.rows)
    values = ({index: arguments.leaves[index].value for index in indices} for indices in others)
    return Inputs(*weights, *values, position=None)  # type: ignore[call-arg, misc]


def _on_all_devices(step: DeviceStep, inputs: Inputs) -> Outputs:
    arguments = step.arguments
    inputs = inputs._replace(position=jnp.asarray(np.arange(arguments.batch_devices, dtype=np.int32)))
    if not arguments.manual_axes:
        return step(inputs)

    def specs(indices: list[int]) -> dict[int, dict[str, PartitionSpec]]:
        return {index: {name: how.spec for name, how in step.gathers[index].items()} for index in indices}

    rows = {index: spec_of(found.splits) for index, found in arguments.rows.items()}
    trained, frozen, state = map(specs, (arguments.trained, arguments.frozen, arguments.state))
    in_specs = Inputs(
        trained, frozen, state, _REPLICATED, _REPLICATED, rows, spec_of((arguments.batch_axes,))
    )
    grads = {index: spec for index, parts in trained.items() for spec in parts.values()}
    out_specs = Outputs(_REPLICATED, grads, _REPLICATED, _REPLICATED, next(iter(rows.values()), _REPLICATED))
    mapped = jax.shard_map(
        step,
        mesh=arguments.mesh,
        in_specs=(in_specs,),
        out_specs=out_specs,
        axis_names=frozenset(arguments.manual_axes),
        check_vma=False,
    )
    typed = functools.partial(_typed, arguments)
    outputs = mapped(jax.tree.map(typed, inputs, jax.tree.broadcast(in_specs, inputs)))
    return outputs._replace(
        grads={
            index: constrained_like(grad, arguments.leaves[index].value)
            for index, grad in outputs.grads.items()
        },
        state={
            index: stored_like(value, arguments.leaves[index].value) for index, value in outputs.state.items()
        },
    )


def _typed(arguments: Arguments, array: jax.Array, spec: PartitionSpec) -> jax.Array:
    """`array` split as `spec` along the manual axes that are Explicit, which `shard_map` insists on."""
    mesh = arguments.mesh
    assert mesh is not None
    explicit = set(mesh.explicit_axes).intersection(arguments.manual_axes)
    if not explicit:
        return array
    now = splits_of(jax.typeof(array).sharding.spec, array.ndim)
    splits = tuple(
        (*(axis for axis in wanted if axis in explicit), *(axis for axis in held if axis not in explicit))
        for wanted, held in zip(splits_of(spec, array.ndim), now, strict=True)
    )
    return jax.sharding.reshard(array, NamedSharding(mesh, spec_of(splits)))


def _gradient_tree(model: Any, buffers: dict[int, jax.Array]) -> Any:
    """The gradients in the model's structure; for a module, as the `State` of what has one."""
    leaves, rebuild = flatten(model)  # the model's leaves come first among the arguments'
    grads = {
        index: FlatArray(buffer, value.placement)
        if isinstance(value := leaves[index].value, FlatArray)
        else buffer
        for index, buffer in buffers.items()
    }
    tree = rebuild([grads.get(index) for index in range(len(leaves))])
    if not isinstance(model, (nnx.Pytree, nnx.State)):
        return tree
    chosen = {leaves[index].keys for index in grads}
    state = tree if isinstance(model, nnx.State) else nnx.state(tree, graph=True)
    return nnx.from_flat_state([(path, held) for path, held in nnx.to_flat_state(state) if path in chosen])
