"""Where calibration computes, and where it keeps the activations of the batches that are waiting."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardax.aliases import Tree
from shardax.layouts.host_memory import on_device, on_host


class Devices:
    """The devices of an Auto `mesh`, or the default device. Every program of a calibration is run through it."""

    def __init__(self, mesh: Mesh | None) -> None:
        self.mesh = mesh
        self.count = 1 if mesh is None else mesh.size
        self.are_cpus = (jax.devices()[0] if mesh is None else mesh.devices.flat[0]).platform == "cpu"
        self.replicated = None if mesh is None else NamedSharding(mesh, PartitionSpec())
        self._jitted: dict[Any, Callable[..., Tree]] = {}

    def run(self, jitted: Any, *arguments: Tree, **static: Any) -> Tree:
        """Calls a jitted function, and waits for it, so that no batch takes memory before its turn."""
        return jax.block_until_ready(jitted(*arguments, **static))

    def shared(self, function: Callable[..., Tree], *arguments: Tree) -> Callable[..., Tree]:
        """Returns `function` jitted, or an earlier one that is the same program, as those of like layers are."""
        jitted = jax.jit(function, keep_unused=True)
        lowered = jitted.lower(*arguments)
        return self._jitted.setdefault((lowered.as_text(), lowered.in_tree, lowered.out_tree), jitted)

    def parked(self, arrays: Tree) -> Tree:
        """Moves arrays to the host's memory until `fetched` is called."""
        return arrays if self.are_cpus else jax.block_until_ready(jax.tree.map(on_host, arrays))

    def fetched(self, arrays: Tree) -> Tree:
        """Moves arrays to the devices' own memory."""
        return jax.tree.map(on_device, arrays)

    def read(self, array: jax.Array) -> np.ndarray:
        """Returns the values of a replicated array."""
        return np.asarray(array)

    def placed(self, rows: np.ndarray) -> jax.Array:
        """Puts an array that every process has on the devices, with its rows split over them."""
        if self.mesh is None:
            return jax.device_put(rows)
        return jax.make_array_from_callback(
            rows.shape, sharding_along(0, rows.shape, self.mesh), rows.__getitem__
        )


def sharding_along(axis: int, shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """Returns the split of `axis` over as many of the mesh's axes as divide it."""
    names: tuple[str, ...] = ()
    for name in mesh.axis_names:
        if shape[axis] % math.prod(mesh.shape[each] for each in (*names, name)) == 0:
            names += (name,)
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, names or None))
