"""An optimizer's update whose state lies in host memory, and comes to the device a share at a time."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from shardax.aliases import Tree
from shardax.layouts.host_memory import is_on_host, on_device, on_host
from shardax.parallel.tangents import after

Entry = TypeVar("Entry")

_TURNS = 8


def updated_in_turns(
    update: Callable[[Tree], tuple[Tree, Tree]], gradients: Tree, state: Tree
) -> tuple[Tree, Tree]:
    """Returns `update(state)`, which is the updates and the new state. State that was on the host goes back there.

    XLA would fetch all moments before the forward pass. So the whole update is traced once for each share of
    the parameters, on moments that wait until the previous share is back. XLA drops what a turn does not use.
    """
    old_state, structure = jax.tree.flatten(state)
    is_offloaded = any(isinstance(leaf, jax.core.Tracer) and is_on_host(leaf) for leaf in old_state)
    turns = _turns(gradients, state, _TURNS if is_offloaded else 1)
    first_of_state = len(turns) - len(old_state)  # the results are the updates, and then the state
    kept: list[jax.Array | None] = [None] * len(turns)
    sent_back: list[jax.Array] = []
    for turn in sorted({0, *turns}):
        fetched = map(on_device, _delayed(old_state, sent_back))
        results, result_structure = jax.tree.flatten(update(jax.tree.unflatten(structure, fetched)))
        sent_back = []
        for index, own_turn in enumerate(turns):
            if own_turn != turn:
                continue
            result = results[index]
            if index >= first_of_state and is_on_host(old_state[index - first_of_state]):
                result = on_host(result)
                sent_back.append(result)
            kept[index] = result
    return jax.tree.unflatten(result_structure, kept)


def _delayed(arrays: list[jax.Array], awaited: list[jax.Array]) -> list[jax.Array]:
    """Returns `arrays`, of which those on the host cannot be read before `awaited` are ready."""
    if not awaited:
        return arrays
    ready = after(awaited, jnp.zeros(()))
    return [after(ready, array) if is_on_host(array) else array for array in arrays]


def _turns(gradients: Tree, state: Tree, count: int) -> list[int]:
    """Returns the turn of each gradient, and then of each array of the state. The turns are about equal in size."""
    sizes = {path: np.size(leaf) for path, leaf in jax.tree.leaves_with_path(gradients)}
    total = max(sum(sizes.values()), 1)
    turns = {}
    start = 0
    for path, size in sizes.items():
        turns[path] = count * start // total
        start += size
    state_turns = [entry_of_parameter(path, turns) or 0 for path, _ in jax.tree.leaves_with_path(state)]
    return [*turns.values(), *state_turns]


def entry_of_parameter(path: KeyPath, by_parameter: Mapping[KeyPath, Entry]) -> Entry | None:
    """Returns the entry of the parameter that the optimizer state at `path` belongs to: its path ends `path`."""
    for start in range(len(path) + 1):
        if path[start:] in by_parameter:
            return by_parameter[path[start:]]
    return None
