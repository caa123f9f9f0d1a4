"""`optimizer`: an optax transformation that sees logical shapes, with its state in shards."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from shardax.aliases import Tree
from shardax.errors import TrainingError
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.layouts.flat_array import FlatArray, PlainOrFlat, buffer_of, placement_of
from shardax.layouts.placement import Placement
from shardax.layouts.targets import lies_on_host
from shardax.layouts.tree_moves import constrain
from shardax.layouts.trees import flatten
from shardax.layouts.update_boxes import Boxed, unboxed
from shardax.training.flat_ops import run_on_shards, typed_placement
from shardax.training.host_updates import entry_of_parameter, updated_in_turns


def optimizer(
    tx: optax.GradientTransformation, model: object = None
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optax transformation so that it sees each parameter in its logical shape, whatever its layout.

        optimizer = nnx.Optimizer(model, sx.optimizer(optax.adafactor(1e-3)), wrt=nnx.Param)

    You need it for padded and ragged parameters, for muon on Explicit axes, and for state in host memory, which
    comes to the device for the update and then goes back. State that has its parameter's shape takes that parameter's
    layout, and padding stays zero. Elementwise steps, norms and masks run on the shards. A leaf is gathered only
    for other operations.

    Args:
        tx: Any optax transformation.
        model: Optional and without effect, as each parameter carries its own layout.
    """
    if not _is_transformation(tx):
        raise TrainingError(f"sx.optimizer takes an optax transformation, but got {type(tx).__name__}.")
    inner = tx.update.inner if isinstance(tx.update, _Update) else tx
    return optax.GradientTransformationExtraArgs(_Init(inner), _Update(inner))


def wrap_optimizers(tree: Tree) -> Tree:
    """Wraps each `nnx.Optimizer` and `TrainState` of a fresh `tree`, if any of its leaves needs that."""

    def is_node(node: object) -> bool:
        return isinstance(node, nnx.Pytree) or _is_train_state(node)

    def wrapped(node: Tree) -> Tree:
        return dataclasses.replace(node, tx=optimizer(node.tx)) if _is_train_state(node) else node

    nodes = jax.tree.leaves(tree, is_leaf=is_node)
    optimizers = []
    for node in nodes:
        if isinstance(node, nnx.Pytree):
            optimizers += [inner for _, inner in nnx.iter_graph(node) if isinstance(inner, nnx.Optimizer)]
    has_train_state = any(map(_is_train_state, nodes))
    if not optimizers and not has_train_state:
        return tree
    leaves, _ = flatten(tree)
    if not any(_needs_wrapper(leaf.value) for leaf in leaves):
        return tree
    for node in optimizers:
        node.tx = optimizer(node.tx)
    return jax.tree.map(wrapped, tree, is_leaf=is_node) if has_train_state else tree


# `_Init` and `_Update` compare by `inner`, so that wrapping the same transformation twice recompiles nothing.


@dataclass(frozen=True)
class _Init:
    inner: optax.GradientTransformation

    @on_own_mesh
    def __call__(self, params: Tree) -> Tree:
        parameters = _by_path(params)
        owners = {path: _placement(value) for path, value in parameters.items()}
        if all(owner.mesh is None for owner in owners.values()):
            return self.inner.init(params)

        def placement(path: KeyPath, state: jax.ShapeDtypeStruct) -> Placement | None:
            owner = entry_of_parameter(path, owners)
            is_counter = state.shape == () and not jnp.issubdtype(state.dtype, jnp.inexact)
            return owner if owner is not None and owner.shape == state.shape and not is_counter else None

        @jax.jit(keep_unused=True)  # so that counters start on the parameters' mesh
        def initial_state(params: Tree) -> Tree:
            return run_on_shards(self.inner.init, [params], placement)

        return _for_nnx(initial_state(params), params)


@dataclass(frozen=True)
class _Update:
    inner: optax.GradientTransformation

    @on_own_mesh
    def __call__(self, updates: Tree, state: Tree, params: Tree = None, **extra: Tree) -> tuple[Tree, Tree]:
        state = jax.tree.map(unboxed, state, is_leaf=lambda node: isinstance(node, Boxed))
        results, state = updated_in_turns(
            lambda state: self._step(updates, state, params, extra), updates, state
        )
        return results, _for_nnx(state, updates)

    def _step(self, updates: Tree, state: Tree, params: Tree, extra: dict[str, Tree]) -> tuple[Tree, Tree]:
        inner = optax.with_extra_args_support(self.inner)
        flat_extra = {name: value for name, value in extra.items() if _has_flat_leaves(value)}
        parameters = _by_path(updates) | _by_path(params)
        moments = _by_path(state)

        def update(
            updates: Tree, state: Tree, params: Tree, flat_extra: dict[str, Tree]
        ) -> tuple[Tree, Tree]:
            return inner.update(updates, state, params, **(extra | flat_extra))

        def placement(path: KeyPath, _: jax.ShapeDtypeStruct) -> Placement | None:
            is_update = path[0].idx == 0
            inputs = parameters if is_update else moments
            return typed_placement(inputs.get(path[1:]))

        def pinned(path: KeyPath, value: PlainOrFlat) -> PlainOrFlat:
            return _replicated_if_other_shape(value, entry_of_parameter(path, parameters))

        arguments = [updates, state, params, flat_extra]
        if _has_flat_leaves(arguments):
            updates, state = run_on_shards(update, arguments, placement)
        else:
            updates, state = update(*arguments)
        return updates, jax.tree.map_with_path(pinned, state, is_leaf=_is_flat)


def _replicated_if_other_shape(state: PlainOrFlat, parameter: PlainOrFlat | None) -> PlainOrFlat:
    """Replicates state such as a factored moment. Otherwise the compiler splits it, and the next step recompiles."""
    if parameter is None or not isinstance(state, jax.core.Tracer):
        return state
    if isinstance(parameter, FlatArray):
        mesh = parameter.placement.mesh
    elif state.shape == parameter.shape:
        return state
    else:
        mesh = jax.typeof(parameter).sharding.mesh
    assert mesh is not None
    if mesh.empty or mesh.manual_axes:
        return state
    return constrain(state, NamedSharding(mesh, PartitionSpec()))


def _for_nnx(state: Tree, like: Tree) -> Tree:
    """Boxes the flat leaves of `state` if `like` is an NNX state without Variables, as `nnx.Optimizer` gives."""
    nodes = jax.tree.leaves(like, is_leaf=lambda node: isinstance(node, nnx.Variable))
    if not isinstance(like, nnx.State) or any(isinstance(node, nnx.Variable) for node in nodes):
        return state
    return jax.tree.map(
        lambda value: Boxed.around(value) if _is_flat(value) else value, state, is_leaf=_is_flat
    )


def _is_flat(node: object) -> bool:
    return isinstance(node, FlatArray)


def _has_flat_leaves(tree: Tree) -> bool:
    return any(map(typed_placement, jax.tree.leaves(tree, is_leaf=_is_flat)))


def _placement(parameter: PlainOrFlat) -> Placement:
    typed = typed_placement(parameter) if isinstance(parameter, jax.core.Tracer) else None
    return typed or placement_of(parameter).in_memory(host=False)


def _by_path(tree: Tree) -> dict[KeyPath, PlainOrFlat]:
    return dict(jax.tree.leaves_with_path(tree, is_leaf=_is_flat))


def _needs_wrapper(value: object) -> bool:
    if isinstance(value, FlatArray) and value.placement.is_padded:
        return True
    is_typed = isinstance(value, (FlatArray, jax.Array)) and typed_placement(buffer_of(value)) is not None
    return is_typed or lies_on_host(value)


def _is_transformation(tx: object) -> bool:
    return callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))


def _is_train_state(node: object) -> bool:
    return dataclasses.is_dataclass(node) and _is_transformation(getattr(node, "tx", None))
