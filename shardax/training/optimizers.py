"""`optimizer`: an optax transformation that sees logical shapes, with its state in shards."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from shardax.errors import TrainingError
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray, buffer_of
from shardax.layouts.placement import Placement
from shardax.layouts.tree_moves import constrain
from shardax.layouts.trees import Keys, Leaf, flatten
from shardax.training.flat_ops import evaluate
from shardax.training.host_updates import updated_in_turns
from shardax.training.known_layouts import known_layout


def optimizer(tx: optax.GradientTransformation, model: Any) -> optax.GradientTransformationExtraArgs:
    """`tx`, seeing each parameter in its logical shape whatever its layout.

        optimizer = nnx.Optimizer(model, sx.optimizer(optax.adafactor(1e-3), model), wrt=nnx.Param)

    Without it, adafactor, muon and decay masks by `ndim` silently compute something else on flat
    parameters. State that has its parameter's shape takes its layout, and padding stays zero.
    Elementwise steps, norms and masks run on the shards; a leaf is gathered only for what needs more.
    State in host memory comes to the device for the update, and goes back.

    Args:
        tx: Any optax transformation.
        model: The sharded model or parameters. NNX hands optax bare buffers, so their layouts are
            taken from here. They follow when the model and its optimizer are moved or restored
            together. Otherwise set `optimizer.tx = sx.optimizer(optimizer.tx, model)`.
    """
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TrainingError(
            f"sx.optimizer takes an optax transformation and then the model, but got {type(tx).__name__}."
        )
    wrapped = _wrapper_of(tx)
    inner = optax.with_extra_args_support(tx) if wrapped is None else wrapped.inner
    leaves = flatten(model)[0]
    # Outside NNX a flat parameter carries its own layout.
    logical = _Logical(
        inner, _placements(leaves) if any(leaf.variable is not None for leaf in leaves) else {}
    )
    return optax.GradientTransformationExtraArgs(logical.init, logical.update)


def rebind_optimizers(tree: Any) -> None:
    """Tells each `nnx.Optimizer` that uses `sx.optimizer` how its model in `tree` is laid out now."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Pytree))
    found = [inner for node in nodes if isinstance(node, nnx.Pytree) for _, inner in nnx.iter_graph(node)]
    for node in found:
        if isinstance(node, nnx.Optimizer) and (wrapped := _wrapper_of(node.tx)) is not None:
            shapes = {keys: placement.shape for keys, placement in wrapped.placements.items()}
            layouts = (_placements(flatten(module)[0]) for module in found if isinstance(module, nnx.Module))
            fitting = [
                now for now in layouts if {keys: placement.shape for keys, placement in now.items()} == shapes
            ]
            if fitting and all(now == fitting[0] for now in fitting) and fitting[0] != wrapped.placements:
                logical = dataclasses.replace(wrapped, placements=fitting[0])
                node.tx = optax.GradientTransformationExtraArgs(logical.init, logical.update)


@dataclass(frozen=True, eq=False)
class _Logical:
    inner: optax.GradientTransformationExtraArgs
    placements: Mapping[Keys, Placement]

    @on_own_mesh
    def init(self, params: Any) -> Any:
        leaves, rebuild = flatten(params)
        values = [self._attached(leaf) for leaf in leaves]
        owners = _flat_placements(leaves, values)
        traced: dict[str, Any] = {}

        def logical_init(*arrays: Any) -> list[Any]:
            traced["leaves"], traced["rebuild"] = flatten(self.inner.init(rebuild(arrays)))
            return [leaf.value for leaf in traced["leaves"]]

        def placements() -> list[Placement | None]:
            return [_owner(leaf, owners) for leaf in traced["leaves"]]

        state = jax.jit(lambda values: evaluate(logical_init, values, placements), keep_unused=True)(values)
        bare = any(value is not leaf.value for leaf, value in zip(leaves, values, strict=True))
        return traced["rebuild"](list(map(buffer_of, state)) if bare else state)

    @on_own_mesh
    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return updated_in_turns(lambda state: self._updated(updates, state, params, extra), updates, state)

    def _updated(self, updates: Any, state: Any, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        structure: Any = jax.tree.structure(updates)
        shaped = {name: given for name, given in extra.items() if structure == jax.tree.structure(given)}
        update_leaves, rebuild_updates = flatten(updates)
        state_leaves, rebuild_state = flatten(state)
        other_leaves, rebuild_others = flatten((params, shaped))
        gradients = [self._attached(leaf) for leaf in update_leaves]
        others = [self._attached(leaf, skip=1 + leaf.keys[0]) for leaf in other_leaves]

        # A bare buffer does not show whether it is flat. The logical state does.
        owners = _flat_placements(update_leaves, gradients)
        abstract = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in gradients]
        logical_state = flatten(
            jax.eval_shape(lambda arrays: self.inner.init(rebuild_updates(arrays)), abstract)
        )[0]
        by_keys = {leaf.keys: _owner(leaf, owners) for leaf in logical_state}
        moments = [_with_placement(leaf, by_keys.get(leaf.keys)) for leaf in state_leaves]
        first, second = len(gradients), len(gradients) + len(moments)

        def logical_update(*arrays: Any) -> list[Any]:
            given, named = rebuild_others(arrays[second:])
            results = self.inner.update(
                rebuild_updates(arrays[:first]), rebuild_state(arrays[first:second]), given, **extra | named
            )
            return [leaf.value for result in results for leaf in flatten(result)[0]]

        placements = [
            value.placement if isinstance(value, FlatArray) else None for value in gradients + moments
        ]
        results = evaluate(logical_update, gradients + moments + others, lambda: placements)
        results[first:] = [
            _settled(result, _parameter_of(leaf, owners))
            for leaf, result in zip(state_leaves, results[first:], strict=True)
        ]
        held = [
            result if isinstance(leaf.value, FlatArray) else buffer_of(result)
            for leaf, result in zip(update_leaves + state_leaves, results, strict=True)
        ]
        return rebuild_updates(held[:first]), rebuild_state(held[first:])

    def _attached(self, leaf: Leaf, skip: int = 0) -> Any:
        """A parameter or its gradient, as a `FlatArray` if it is flat. Its path follows `skip` keys."""
        if isinstance(leaf.value, FlatArray) or leaf.variable is not None:
            return leaf.value
        placement = self.placements.get(leaf.keys[skip:])
        if placement is None and any(known.flat for known in self.placements.values()):
            raise TrainingError(
                f"{leaf.path} is not in the model that sx.optimizer was given. "
                "Give it the model or the parameters that it updates."
            )
        return _with_placement(leaf, placement)


def _wrapper_of(tx: Any) -> _Logical | None:
    owner = getattr(tx.update, "__self__", None)
    return owner if isinstance(owner, _Logical) else None


def _placements(leaves: Sequence[Leaf]) -> dict[Keys, Placement]:
    return {
        leaf.keys: leaf.value.placement.in_memory(host=False)
        if isinstance(leaf.value, FlatArray)
        else Placement(leaf.shape)
        for leaf in leaves
        if not isinstance(leaf.value, Composite)
    }


def _flat_placements(leaves: Sequence[Leaf], values: Sequence[Any]) -> dict[Keys, Placement | None]:
    return {
        leaf.keys: value.placement if isinstance(value, FlatArray) else None
        for leaf, value in zip(leaves, values, strict=True)
    }


def _parameter_of(leaf: Leaf, owners: Mapping[Keys, Placement | None]) -> Placement | None:
    """The flat placement of the parameter whose path ends that of a leaf of the state."""
    endings = (leaf.keys[start:] for start in range(len(leaf.keys) + 1))
    return next((owners[ending] for ending in endings if ending in owners), None)


def _settled(state: Any, parameter: Placement | None) -> Any:
    """Replicates a flat parameter's other state, or the compiler splits it and the step compiles again."""
    if parameter is None or parameter.mesh is None or isinstance(state, FlatArray):
        return state
    return constrain(state, NamedSharding(parameter.mesh, PartitionSpec()))


def _owner(leaf: Leaf, owners: Mapping[Keys, Placement | None]) -> Placement | None:
    """The flat placement that a logical moment shares with its parameter, if it has its shape."""
    placement = _parameter_of(leaf, owners)
    is_counter = leaf.shape == () and not jnp.issubdtype(leaf.dtype, jnp.inexact)
    return placement if placement is not None and placement.shape == leaf.shape and not is_counter else None


def _with_placement(leaf: Leaf, placement: Placement | None) -> Any:
    if placement is None or isinstance(leaf.value, FlatArray):
        return leaf.value
    mesh = jax.typeof(leaf.value).sharding.mesh
    moved = placement.flat is not None and not mesh.empty and dict(mesh.shape) != placement.mesh_shape
    # Ragged units in another order leave the mesh and every shape as they were.
    seen = known_layout(leaf.value)
    recut = seen is not None and placement.flat is not None and _cutting(seen) != _cutting(placement)
    if moved or recut or leaf.shape != placement.buffer_shape:
        found = seen or f"a buffer of shape {leaf.shape} on the mesh {dict(mesh.shape)}"
        raise TrainingError(
            f"{leaf.path} has {found}, but "
            f"sx.optimizer was made for {placement}. After sharding the model and its optimizer, set "
            "`optimizer.tx = sx.optimizer(optimizer.tx, model)`."
        )
    return leaf.value if placement.flat is None else FlatArray(leaf.value, placement)


def _cutting(placement: Placement) -> tuple[Any, ...]:
    return placement.shape, placement.splits, placement.cuts
