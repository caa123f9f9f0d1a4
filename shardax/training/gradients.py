"""`value_and_grad` and `evaluate` for a model whose parameters are in flat or ragged shards."""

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
from shardax.layouts.ambient_mesh import apart_from_other_mesh
from shardax.layouts.flat_array import FlatArray, buffer_of
from shardax.layouts.placement import spec_of, splits_of
from shardax.layouts.targets import WHOLE, parts_of
from shardax.layouts.tree_moves import constrain
from shardax.layouts.trees import flatten, is_array
from shardax.parallel.gathers import constrained_like, stored_like
from shardax.training.arguments import Arguments, sort_arguments
from shardax.training.device_step import DeviceStep, Inputs, Outputs
from shardax.training.known_layouts import remember_layouts
from shardax.training.step_options import BatchSpec, Options

_REPLICATED = PartitionSpec()


def value_and_grad(
    loss_fn: Callable[..., Any],
    has_aux: bool = False,
    wrt: Any = nnx.Param,
    *,
    batch_spec: BatchSpec | None = None,
    gather_dtype: DTypeLike | None = None,
    microbatches: int = 1,
    whole_batch: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """Like `nnx.value_and_grad`, for a sharded model. Each gradient comes in its parameter's layout.

        loss, grads = sx.value_and_grad(loss_fn)(model, batch)

    By default `loss_fn` runs on each device and sees only that device's rows, which is right for a loss
    that treats each row alone. If rows meet, as in DPO over `[chosen; rejected]`, in-batch negatives or
    BatchNorm, or if the model has its own sharding constraints or `shard_map`, pass `whole_batch=True`.

    Call it under `jit`. With several processes a NumPy batch must be the same in all of them, and each
    uses only its devices' rows of it. If each loads its own rows, pass `sx.global_batch(rows, mesh)`.

    An optimizer that looks at shapes, such as adafactor, muon or a decay mask by `ndim`, silently
    computes something else on flat gradients. Wrap it in `sx.optimizer`.

    Args:
        loss_fn: Takes an ordinary model and the other arguments. It returns a scalar, in which case
            devices and microbatches weigh equally, or an `sx.Mean`. RNG counters and statistics advance.
            On each device by itself it may reduce over the batch with `jax.lax.psum` and the batch's mesh
            axes, and PRNG keys differ between devices. What it closes over is the same on all of them,
            so pass the batch and the keys as arguments.
        has_aux: Whether it returns `(loss, aux)`. In `aux`, an `sx.Mean`, `sx.Sum` or `sx.Max` is reduced
            as it says, a float scalar is averaged, an array with an entry for each row is concatenated,
            and what is equal on all devices is returned as it is.
        wrt: What gets a gradient: an NNX filter, or globs over dotted paths. In a plain pytree the other
            leaves get None.
        batch_spec: How the batch is split: one spec, or one for each argument after the model. By
            default rows are split over every mesh axis that does no tensor parallelism. A model
            without flat parameters by default sees the whole batch, and the compiler splits it.
        gather_dtype: The dtype, such as bfloat16, in which the weights that are sent or trained are used.
            Gradients are reduced in the parameters' own dtype.
        microbatches: Into how many parts each device cuts its rows, to accumulate their gradients. Of
            a whole batch, row `i` goes to part `i % microbatches`.
        whole_batch: Whether `loss_fn` sees the global batch, as under `nnx.value_and_grad`.

    Raises:
        TrainingError: if the batch does not divide, or devices would disagree on a result.
    """
    options = Options(wrt, batch_spec, gather_dtype, microbatches, whole_batch, has_aux)

    @functools.wraps(loss_fn)
    def differentiated(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        outputs = _run(loss_fn, options, model, args, kwargs)
        value = (outputs.loss, _auxiliary(outputs)) if has_aux else outputs.loss
        return value, _gradient_tree(model, outputs.grads)

    return differentiated


def evaluate(
    function: Callable[..., Any],
    *,
    wrt: Any = nnx.Param,
    batch_spec: BatchSpec | None = None,
    gather_dtype: DTypeLike | None = None,
    microbatches: int = 1,
    whole_batch: bool = False,
) -> Callable[..., Any]:
    """`function` of a sharded model and a batch, run as `sx.value_and_grad` runs it but without gradients.

        loss, metrics = jax.jit(sx.evaluate(loss_fn, gather_dtype=jnp.bfloat16))(model, batch)

    It returns any pytree, whose leaves are merged as those of `aux` are. The options are those of
    `sx.value_and_grad`; `wrt` only tells `gather_dtype` which replicated weights training would cast.
    """
    options = Options(wrt, batch_spec, gather_dtype, microbatches, whole_batch, differentiate=False)

    @functools.wraps(function)
    def evaluated(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        as_loss = lambda *args, **kwargs: (0.0, function(*args, **kwargs))  # noqa: E731
        return _auxiliary(_run(as_loss, options, model, args, kwargs))

    return evaluated


def _run(loss_fn: Callable[..., Any], options: Options, model: Any, args: Any, kwargs: Any) -> Outputs:
    with apart_from_other_mesh(model):
        arguments = sort_arguments(model, args, kwargs, options)
        if options.differentiate and not arguments.trained:
            raise TrainingError(
                f"The model has no floating-point parameter that wrt={options.wrt!r} selects."
            )
        remember_layouts(arguments.leaves[index].value for index in arguments.trained)
        step = DeviceStep(loss_fn, arguments, options)
        outputs = jax.jit(functools.partial(_on_all_devices, step), inline=True)(_inputs(arguments))
    for index, value in outputs.state.items():
        arguments.leaves[index].variable.set_raw_value(value)  # type: ignore[union-attr]
    return outputs


def _auxiliary(outputs: Outputs) -> Any:
    either = lambda even, rows: rows if even is None else even  # noqa: E731
    return jax.tree.map(either, outputs.even_aux, outputs.row_aux, is_leaf=lambda node: node is None)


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
    if arguments.manual_axes:
        outputs = _on_each_device(step, inputs)
    else:
        rows = {index: _spread(arguments, index, array) for index, array in inputs.rows.items()}
        outputs = step(inputs._replace(rows=rows))
    values = [leaf.value for leaf in arguments.leaves]
    return outputs._replace(
        grads={index: constrained_like(grad, values[index]) for index, grad in outputs.grads.items()},
        state={index: stored_like(value, values[index]) for index, value in outputs.state.items()},
    )


def _spread(arguments: Arguments, index: int, array: jax.Array) -> jax.Array:
    """A batch array under its splits. The axes after those are left to the compiler."""
    splits, mesh = arguments.spread.get(index), arguments.mesh
    if splits is None or mesh is None:
        return array
    if len(splits) == array.ndim:
        return constrain(array, NamedSharding(mesh, spec_of(splits)))
    rest = [PartitionSpec.UNCONSTRAINED] * (array.ndim - 1)
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(splits[0], *rest)))


def _on_each_device(step: DeviceStep, inputs: Inputs) -> Outputs:
    arguments = step.arguments

    def specs(indices: list[int]) -> dict[int, dict[str, PartitionSpec]]:
        return {index: {name: how.spec for name, how in step.gathers[index].items()} for index in indices}

    rows = {index: spec_of(found.splits) for index, found in arguments.rows.items()}
    trained, frozen, state = map(specs, (arguments.trained, arguments.frozen, arguments.state))
    in_specs = Inputs(
        trained, frozen, state, _REPLICATED, _REPLICATED, rows, spec_of((arguments.batch_axes,))
    )
    grads = {index: parts[WHOLE] for index, parts in trained.items() if step.options.differentiate}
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
    return mapped(jax.tree.map(typed, inputs, jax.tree.broadcast(in_specs, inputs)))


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
        return jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, tree)  # such as a function
    chosen = {leaves[index].keys for index in grads}
    state = tree if isinstance(model, nnx.State) else nnx.state(tree, graph=True)
    return nnx.from_flat_state([(path, held) for path, held in nnx.to_flat_state(state) if path in chosen])
