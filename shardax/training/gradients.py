"""`value_and_grad` and `evaluate`, for a model in any layout."""

import functools
from collections.abc import Callable

import jax
from flax import nnx
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.errors import TrainingError
from shardax.layouts.ambient_mesh import without_other_mesh
from shardax.layouts.flat_array import FlatArray, FlatGradient, PlainOrFlat
from shardax.layouts.trees import Keys, Leaf, flatten, is_array
from shardax.parallel.changes import apply_changes
from shardax.training.arguments import Arguments, sort_arguments
from shardax.training.batches import check_global
from shardax.training.each_device import of_each_device
from shardax.training.passes import LossFunction, Outputs
from shardax.training.reductions import loss_and_aux
from shardax.training.step import run_step
from shardax.training.step_options import BatchSpec, Options


def value_and_grad(
    loss_fn: Callable[..., Tree],
    has_aux: bool = False,
    wrt: nnx.filterlib.Filter = nnx.Param,
    *,
    batch_spec: BatchSpec | None = None,
    gather_dtype: DTypeLike | None = None,
    microbatches: int = 1,
    whole_batch: bool = True,
) -> Callable[..., tuple[Tree, Tree]]:
    """Works like `nnx.value_and_grad` for a model in any layout. Each gradient comes in its parameter's layout.

        loss, grads = sx.value_and_grad(loss_fn)(model, batch)

    The loss, the gradients and all that the loss updates are what one device would give. Call it under `jit`.
    With several processes, pass the batch through `sx.global_batch`.

    Args:
        loss_fn: Takes an ordinary model and the other arguments, and returns a scalar or an `sx.Mean`.
        has_aux: Whether it returns `(loss, aux)`. An `sx.Mean`, `sx.Sum` or `sx.Max` in `aux` gives its value.
        wrt: What gets a gradient: an NNX filter, or globs over dotted paths. In a plain pytree the other
            leaves get None.
        batch_spec: How the batch is split: one spec, or one for each argument after the model. By default
            rows are split over every mesh axis that does no tensor parallelism.
        gather_dtype: The dtype, such as bfloat16, in which the weights that are sent or trained are used.
            Gradients come in the parameters' own dtype.
        microbatches: Into how many parts the rows are split, to accumulate their gradients. Row `i` goes to
            part `i % microbatches`. A loss that is not a plain mean or sum over rows must return an `sx.Mean`.
        whole_batch: With False, `loss_fn` runs on each device and sees only that device's rows, for code that
            reduces with `jax.lax.psum` itself. Scalars are then averaged over the devices.

    Raises:
        TrainingError: if the result of the whole batch cannot be known from microbatches, or if each process
            has passed a batch of its own.
    """
    options = Options(wrt, batch_spec, gather_dtype, microbatches, whole_batch)

    def function(tree: Tree) -> tuple[Tree, Tree]:
        model, args, kwargs = tree
        return loss_and_aux(loss_fn(model, *args, **kwargs), has_aux)

    @functools.wraps(loss_fn)
    def differentiated(model: Tree, /, *args: Tree, **kwargs: Tree) -> tuple[Tree, Tree]:
        arguments, outputs = _run(function, options, model, args, kwargs)
        grads = _gradient_tree(model, arguments, outputs.grads)
        apply_changes(outputs.changes, (model, args, kwargs))
        if has_aux:
            return (outputs.loss, outputs.aux), grads
        return outputs.loss, grads

    return differentiated


def evaluate(
    function: Callable[..., Tree],
    *,
    wrt: nnx.filterlib.Filter = nnx.Param,
    batch_spec: BatchSpec | None = None,
    gather_dtype: DTypeLike | None = None,
    microbatches: int = 1,
    whole_batch: bool = True,
) -> Callable[..., Tree]:
    """Returns `function` of a sharded model and a batch, run as `sx.value_and_grad` runs it but without gradients.

        loss, metrics = jax.jit(sx.evaluate(loss_fn, gather_dtype=jnp.bfloat16))(model, batch)

    `function` may return any pytree, which is treated like a loss's `aux`. The options are those of
    `sx.value_and_grad`. Give the same `wrt` as in training, so that `gather_dtype` casts the same weights.
    """
    options = Options(wrt, batch_spec, gather_dtype, microbatches, whole_batch, differentiate=False)

    def as_loss(tree: Tree) -> tuple[Tree, Tree]:
        model, args, kwargs = tree
        return 0.0, function(model, *args, **kwargs)

    @functools.wraps(function)
    def evaluated(model: Tree, /, *args: Tree, **kwargs: Tree) -> Tree:
        _, outputs = _run(as_loss, options, model, args, kwargs)
        apply_changes(outputs.changes, (model, args, kwargs))
        return outputs.aux

    return evaluated


def _run(
    function: LossFunction, options: Options, model: Tree, args: tuple[Tree, ...], kwargs: dict[str, Tree]
) -> tuple[Arguments, Outputs]:
    with without_other_mesh(model):
        arguments = sort_arguments(model, args, kwargs, options)
        if options.differentiate and not arguments.trained:
            raise TrainingError(
                f"The model has no floating-point parameter that wrt={options.wrt!r} selects."
            )
        check_global(arguments)
        if not options.whole_batch:
            function = of_each_device(function, arguments)
        return arguments, run_step(function, arguments, options)


def _gradient_tree(model: Tree, arguments: Arguments, buffers: list[jax.Array]) -> Tree:
    """Returns the gradients in the model's structure. For a module, that is a `State` of the trained Variables."""
    grads: dict[Keys, PlainOrFlat] = {}
    for position, buffer in zip(arguments.trained, buffers, strict=True):
        leaf = arguments.leaf(position)
        is_padded = isinstance(leaf.value, FlatArray) and leaf.value.placement.is_padded
        grads[leaf.keys[1:]] = FlatGradient(buffer, leaf.value.placement) if is_padded else buffer
    leaves, rebuild = flatten(model)
    if not isinstance(model, (nnx.Pytree, nnx.State)):
        tree = rebuild([_with_placement(grads.get(leaf.keys), leaf) for leaf in leaves])
        # Other leaves, such as an activation function, have no gradient.
        return jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, tree)
    trained = [leaf for leaf in leaves if leaf.keys in grads]
    return nnx.from_flat_state(
        [(leaf.keys, _in_variable(grads[leaf.keys], leaf.variable)) for leaf in trained]
    )


def _with_placement(grad: PlainOrFlat | None, weight: Leaf) -> PlainOrFlat | None:
    """Wraps the gradient of a flat weight, so that its Variable is rebuilt with the weight's placement."""
    if isinstance(weight.value, FlatArray) and isinstance(grad, jax.Array):
        return FlatArray(grad, weight.value.placement)
    return grad


def _in_variable(grad: PlainOrFlat, like: nnx.Variable | None) -> PlainOrFlat | nnx.Variable:
    return grad if like is None else type(like).from_metadata(grad, like.get_metadata())
