"""The bytes that a training state takes on each device, from its shapes alone."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from shardax.layouts.flat_array import buffer_of, placement_of
from shardax.layouts.host_memory import is_on_host
from shardax.layouts.targets import parts_of
from shardax.layouts.trees import Leaf, flatten

KINDS = ("parameters", "gradients", "optimizer", "padding", "host")


def state_bytes(model: Any, optimizer: Any = None) -> np.ndarray:
    """int64 `[devices, KINDS]`. "host" is what lies in host memory on a device's behalf.

    The optimizer may be within `model`. There are gradients for the parameters that it updates.
    """
    own = flatten(model)[0]
    apart = flatten(optimizer)[0]
    leaves = [(leaf, "optimizer" if leaf.role == "moment" else "parameters") for leaf in own]
    leaves += [(leaf, "optimizer") for leaf in apart]
    is_updated = _updated_by((model, optimizer), [*own, *apart], given=optimizer is not None)
    leaves += [(leaf, "gradients") for leaf in own if leaf.role == "parameter" and is_updated(leaf)]
    counts = collections.Counter(
        (
            "host" if kind != "gradients" and is_on_host(buffer_of(part)) else kind,
            placement_of(part),
            part.dtype.itemsize,
        )
        for leaf, kind in leaves
        for part in parts_of(leaf.value).values()
        if hasattr(part, "dtype")
    )
    nbytes = np.zeros((max((placement.ranks for _, placement, _ in counts), default=1), len(KINDS)), np.int64)
    for (kind, placement, itemsize), count in counts.items():
        held = placement.held()
        rows = nbytes[: placement.ranks]
        rows[:, KINDS.index(kind)] += held * itemsize * count
        padding = (math.prod(placement.local_shape) - held) * itemsize * count
        rows[:, KINDS.index("host" if kind == "host" else "padding")] += padding
    return nbytes


def _updated_by(trees: Any, leaves: Sequence[Leaf], given: bool) -> Callable[[Leaf], bool]:
    """An `nnx.Optimizer` says what it updates. Of any other, the moments show it if it has some."""
    tops = jax.tree.leaves(trees, is_leaf=lambda node: isinstance(node, nnx.Pytree))
    nodes = [node for top in tops if isinstance(top, nnx.Pytree) for _, node in nnx.iter_graph(top)]
    filters = [nnx.filterlib.to_predicate(node.wrt) for node in nodes if isinstance(node, nnx.Optimizer)]
    with_moments = {leaf.relative for leaf in leaves if leaf.role == "moment"}

    def is_updated(leaf: Leaf) -> bool:
        steps = leaf.path.split(".")
        endings = (".".join(steps[start:]) for start in range(len(steps) + 1))
        if with_moments and with_moments.isdisjoint(endings):
            return False
        if filters and leaf.variable is not None:
            keys = leaf.keys[-1 - leaf.relative.count(".") :]
            return any(chosen(keys, leaf.variable) for chosen in filters)
        return leaf.trainable and bool(given or with_moments)

    return is_updated
