"""The bytes that a training state takes on each device, from its shapes alone."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from flax import nnx

from shardax.aliases import Tree
from shardax.layouts.flat_array import buffer_of, placement_of
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.placement import Placement
from shardax.layouts.targets import parts_of
from shardax.layouts.trees import Leaf, flatten

KINDS = ("parameters", "gradients", "optimizer", "padding", "host")


def state_bytes(model: Tree, optimizer: Tree = None) -> np.ndarray:
    """Returns the bytes of each kind on each device, as int64 `[devices, KINDS]`.

    The optimizer may also be within `model`. Gradients are counted for the parameters that it updates. The kind
    "host" is what is kept in host memory on a device's behalf.
    """
    # Arrays that are alike are counted together, since a placement is slow to evaluate on many devices.
    counts = collections.Counter(_array_forms(model, optimizer))
    devices = max((placement.ranks for _, placement, _ in counts), default=1)
    nbytes = np.zeros((devices, len(KINDS)), np.int64)
    for (kind, placement, itemsize), count in counts.items():
        elements = placement.held()
        padding = math.prod(placement.local_shape) - elements
        padding_kind = "host" if kind == "host" else "padding"
        nbytes[: placement.ranks, KINDS.index(kind)] += elements * itemsize * count
        nbytes[: placement.ranks, KINDS.index(padding_kind)] += padding * itemsize * count
    return nbytes


def device_state_bytes(state: Tree) -> int:
    """Returns the bytes of `state` and its gradients on the fullest device, without those in host memory."""
    on_devices = np.delete(state_bytes(state), KINDS.index("host"), axis=1)
    return int(on_devices.sum(axis=1).max())


def _array_forms(model: Tree, optimizer: Tree) -> Iterator[tuple[str, Placement, int]]:
    """Yields the kind, the placement and the item size of each array of the state and of its gradients."""
    for leaf, kind in _leaves_with_kinds(model, optimizer):
        for part in parts_of(leaf.value).values():
            if not hasattr(part, "dtype"):
                continue
            is_offloaded = kind != "gradients" and is_on_host(buffer_of(part))
            yield "host" if is_offloaded else kind, placement_of(part), part.dtype.itemsize


def _leaves_with_kinds(model: Tree, optimizer: Tree) -> Iterator[tuple[Leaf, str]]:
    """Yields each leaf with its kind. A parameter that is updated comes a second time, for its gradient."""
    model_leaves, _ = flatten(model)
    optimizer_leaves, _ = flatten(optimizer)
    is_updated = _updated_by(model, optimizer, [*model_leaves, *optimizer_leaves])
    for leaf in model_leaves:
        yield leaf, "optimizer" if leaf.role == "moment" else "parameters"
        if leaf.role == "parameter" and is_updated(leaf):
            yield leaf, "gradients"
    for leaf in optimizer_leaves:
        yield leaf, "optimizer"


def _updated_by(model: Tree, optimizer: Tree, leaves: Sequence[Leaf]) -> Callable[[Leaf], bool]:
    """Returns a test of whether the optimizer updates a parameter.

    An `nnx.Optimizer` has a filter that says so. For any other optimizer, the paths of its moments show it.
    """
    filters = [nnx.filterlib.to_predicate(each.wrt) for each in _nnx_optimizers((model, optimizer))]
    moment_paths = {leaf.relative for leaf in leaves if leaf.role == "moment"}
    has_optimizer = optimizer is not None or bool(moment_paths)

    def is_updated(leaf: Leaf) -> bool:
        names = leaf.path.split(".")
        suffixes = (".".join(names[start:]) for start in range(len(names) + 1))
        if moment_paths and moment_paths.isdisjoint(suffixes):
            return False
        if filters and leaf.variable is not None:
            depth = leaf.relative.count(".") + 1
            return any(matches(leaf.keys[-depth:], leaf.variable) for matches in filters)
        return leaf.trainable and has_optimizer

    return is_updated


def _nnx_optimizers(tree: Tree) -> Iterator[nnx.Optimizer]:
    for root in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Pytree)):
        if not isinstance(root, nnx.Pytree):
            continue
        for _, node in nnx.iter_graph(root):
            if isinstance(node, nnx.Optimizer):
                yield node
