"""`optimizer`: an optax transformation that sees logical shapes, with its state in shards."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from shardax.errors import TrainingError
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.layouts.flat_array import FlatArray, buffer_of, placement_of
from shardax.layouts.placement import Placement
from shardax.layouts.targets import lies_on_host
from shardax.layouts.tree_moves import constrain
from shardax.layouts.trees import flatten
from shardax.layouts.update_boxes import Boxed, unboxed
from shardax.training.flat_ops import run_on_shards, typed_placement
from shardax.training.host_updates import updated_in_turns

Tree = TypeVar("Tree")


def optimizer(
    tx: optax.GradientTransformation, model: object = None
) -> optax.GradientTransformationExtraArgs:
    """Returns `tx`, made to see each parameter in its logical shape whatever its layout.

        optimizer = nnx.Optimizer(model, sx.optimizer(optax.adafactor(1e-3)), wrt=nnx.Param)

    Padded and ragged parameters need it, as does muon on Explicit axes, and state in host memory, which comes
    to the device for the update and goes back. State that has its parameter's shape takes its
    layout, and padding stays zero. Elementwise steps, norms and masks run on the shards, and a leaf is
    gathered only for what needs more.

    Args:
        tx: Any optax transformation.
        model: Not needed, as each parameter carries its own layout.
    """
    if not _is_transformation(tx):
        raise TrainingError(f"sx.optimizer takes an optax transformation, but got {type(tx).__name__}.")
    inner = tx.update.inner if isinstance(tx.update, _Update) else tx
    return optax.GradientTransformationExtraArgs(_Init(inner), _Update(inner))


def wrap_optimizers(tree: Tree) -> Tree:
    """Wraps each `nnx.Optimizer` and `TrainState` of a fresh `tree`, if any of its leaves needs that."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Pytree) or _is_train_state(node))
    graphs = [node for node in nodes if isinstance(node, nnx.Pytree)]
    optimizers = [
        node for graph in graphs for _, node in nnx.iter_graph(graph) if isinstance(node, nnx.Optimizer)
    ]
    has_train_state = any(map(_is_train_state, nodes))
    if not (optimizers or has_train_state) or not any(
        _needs_wrapper(leaf.value) for leaf in flatten(tree)[0]
    ):
        return tree
    for node in optimizers:
        node.tx = optimizer(node.tx)
    if not has_train_state:
        return tree
    return jax.tree.map(
        lambda node: dataclasses.replace(node, tx=optimizer(node.tx)) if _is_train_state(node) else node,
        tree,
        is_leaf=lambda node: isinstance(node, nnx.Pytree) or _is_train_state(node),
    )


# These two compare by `inner`, so that wrapping it again compiles no step again.


@dataclass(frozen=True)
class _Init:
    inner: optax.GradientTransformation

    @on_own_mesh
    def __call__(self, params: Any) -> Any:
        parameters = _by_path(params)
        owners = {path: _placement(value) for path, value in parameters.items()}
        if all(owner.mesh is None for owner in owners.values()):
            return self.inner.init(params)

        def placement(path: KeyPath, state: jax.Array) -> Placement | None:
            owner = _owner_of(path, owners)
            is_counter = state.shape == () and not jnp.issubdtype(state.dtype, jnp.inexact)
            return owner if owner is not None and owner.shape == state.shape and not is_counter else None

        @jax.jit(keep_unused=True)  # so that counters start on the parameters' mesh
        def initial_state(params: Any) -> Any:
            return run_on_shards(self.inner.init, [params], placement)

        return _for_nnx(initial_state(params), params)


@dataclass(frozen=True)
class _Update:
    inner: optax.GradientTransformation

    @on_own_mesh
    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        state = jax.tree.map(unboxed, state, is_leaf=lambda node: isinstance(node, Boxed))
        results, state = updated_in_turns(
            lambda state: self._step(updates, state, params, extra), updates, state
        )
        return results, _for_nnx(state, updates)

    def _step(self, updates: Any, state: Any, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        inner = optax.with_extra_args_support(self.inner)
        flat_extra = {name: value for name, value in extra.items() if _has_flat_leaves(value)}
        parameters = _by_path(updates) | _by_path(params)
        moments = _by_path(state)

        def update(updates: Any, state: Any, params: Any, flat_extra: dict[str, Any]) -> tuple[Any, Any]:
            return inner.update(updates, state, params, **extra | flat_extra)

        def placement(path: KeyPath, result: jax.Array) -> Placement | None:
            is_update = path[0].idx == 0
            return typed_placement((parameters if is_update else moments).get(path[1:]))

        arguments = [updates, state, params, flat_extra]
        updates, state = (
            run_on_shards(update, arguments, placement) if _has_flat_leaves(arguments) else update(*arguments)
        )
        return updates, jax.tree.map_with_path(
            lambda path, value: _settled(value, _owner_of(path, parameters)), state, is_leaf=_is_flat
        )


def _settled(state: Any, parameter: Any) -> Any:
    """Replicates a parameter's state of another shape, or the compiler splits it and the step compiles again."""
    if parameter is None or _is_flat(state) or not isinstance(state, jax.core.Tracer):
        return state
    mesh = parameter.placement.mesh if _is_flat(parameter) else jax.typeof(parameter).sharding.mesh
    if mesh.empty or mesh.manual_axes or (state.shape == parameter.shape and not _is_flat(parameter)):
        return state
    return constrain(state, NamedSharding(mesh, PartitionSpec()))


def _for_nnx(state: Any, like: Any) -> Any:
    """Boxes the flat leaves of `state` if `like` is an NNX state without Variables, as `nnx.Optimizer` gives."""
    nodes = jax.tree.leaves(like, is_leaf=lambda node: isinstance(node, nnx.Variable))
    if not isinstance(like, nnx.State) or any(isinstance(node, nnx.Variable) for node in nodes):
        return state
    return jax.tree.map(
        lambda value: Boxed.around(value) if _is_flat(value) else value, state, is_leaf=_is_flat
    )


def _is_flat(node: object) -> bool:
    return isinstance(node, FlatArray)


def _has_flat_leaves(tree: Any) -> bool:
    return any(map(typed_placement, jax.tree.leaves(tree, is_leaf=_is_flat)))


def _placement(parameter: Any) -> Placement:
    is_traced = isinstance(parameter, jax.core.Tracer)
    return (is_traced and typed_placement(parameter)) or placement_of(parameter).in_memory(host=False)


def _by_path(tree: Any) -> dict[KeyPath, Any]:
    return dict(jax.tree.leaves_with_path(tree, is_leaf=_is_flat))


def _owner_of(path: KeyPath, owners: Mapping[KeyPath, Any]) -> Any:
    """Returns the entry of the parameter whose path ends that of a leaf of the state."""
    endings = (path[start:] for start in range(len(path) + 1))
    return next((owners[ending] for ending in endings if ending in owners), None)


def _needs_wrapper(value: Any) -> bool:
    if isinstance(value, FlatArray) and value.placement.is_padded:
        return True
    is_typed = isinstance(value, (FlatArray, jax.Array)) and typed_placement(buffer_of(value)) is not None
    return is_typed or lies_on_host(value)


def _is_transformation(tx: object) -> bool:
    return callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))


def _is_train_state(node: object) -> bool:
    return dataclasses.is_dataclass(node) and _is_transformation(getattr(node, "tx", None))
