"""An optimizer's update whose state lies in host memory, and comes to the device a share at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardax.layouts.host_memory import is_on_host, on_device, on_host
from shardax.parallel.tangents import after

_TURNS = 8


def updated_in_turns(update: Callable[[Any], tuple[Any, Any]], gradients: Any, state: Any) -> tuple[Any, Any]:
    """Returns `update(state)`, the updates and the new state, with each array of that in the memory that it was in.

    XLA would fetch all moments before the forward pass. So the whole update is traced once for each share of
    the parameters, on moments that wait for the share before to be back. What a turn does not use is dropped.
    """
    old, structure = jax.tree.flatten(state)
    waits = any(isinstance(leaf, jax.core.Tracer) and is_on_host(leaf) for leaf in old)
    turns = _turns(gradients, state, _TURNS if waits else 1)
    found: list[Any] = [None] * len(turns)
    first = len(turns) - len(old)
    awaited: list[jax.Array] = []
    for turn in sorted({0, *turns}):
        ready = after(awaited, jnp.zeros(())) if awaited else None
        timed = [after(ready, leaf) if awaited and is_on_host(leaf) else leaf for leaf in old]
        results, both = jax.tree.flatten(update(jax.tree.unflatten(structure, map(on_device, timed))))
        awaited = []
        for index in (index for index, own in enumerate(turns) if own == turn):
            found[index] = results[index]
            if index >= first and is_on_host(old[index - first]):
                found[index] = on_host(results[index])
                awaited.append(found[index])
    return jax.tree.unflatten(both, found)


def _turns(gradients: Any, state: Any, count: int) -> list[int]:
    """For each array of both. A moment has the turn of the gradient whose path ends its own."""
    sizes = {path: np.size(leaf) for path, leaf in jax.tree.leaves_with_path(gradients)}
    starts = np.cumsum([0, *sizes.values()]).tolist()
    total = max(sum(sizes.values()), 1)
    turns = {path: count * start // total for path, start in zip(sizes, starts, strict=False)}
    return [
        *turns.values(),
        *(
            next((turns[path[start:]] for start in range(len(path) + 1) if path[start:] in turns), 0)
            for path, _ in jax.tree.leaves_with_path(state)
        ),
    ]
