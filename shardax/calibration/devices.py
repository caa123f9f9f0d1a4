"""Where calibration computes, and where it keeps the activations of the batches that are waiting."""

from collections.abc import Callable, Hashable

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
        first_device = jax.devices()[0] if mesh is None else mesh.devices.flat[0]
        self.are_cpus = first_device.platform == "cpu"
        self.replicated = None if mesh is None else NamedSharding(mesh, PartitionSpec())
        self._jitted: dict[Hashable, Callable[..., Tree]] = {}

    def run(self, jitted: Callable[..., Tree], *arguments: Tree, **static: object) -> Tree:
        """Calls a jitted function, and waits for it, so that no batch takes memory before its turn."""
        return jax.block_until_ready(jitted(*arguments, **static))

    def shared(self, function: Callable[..., Tree], *arguments: Tree) -> Callable[..., Tree]:
        """Returns `function` jitted, or an earlier function that lowers to the same program on these `arguments`.

        So layers of one kind are compiled once.
        """
        jitted = jax.jit(function, keep_unused=True)
        lowered = jitted.lower(*arguments)
        key = (lowered.as_text(), lowered.in_tree, lowered.out_tree)
        return self._jitted.setdefault(key, jitted)

    def to_host(self, arrays: Tree) -> Tree:
        """Moves arrays to host memory, where they wait for `to_device`."""
        if self.are_cpus:
            return arrays
        return jax.block_until_ready(jax.tree.map(on_host, arrays))

    def to_device(self, arrays: Tree) -> Tree:
        """Moves arrays to the devices' own memory."""
        return jax.tree.map(on_device, arrays)

    def read(self, array: jax.Array) -> np.ndarray:
        """Returns the values of a replicated array."""
        return np.asarray(array)

    def placed(self, rows: np.ndarray) -> jax.Array:
        """Puts an array that every process has on the devices, with its rows split over them."""
        if self.mesh is None:
            return jax.device_put(rows)
        sharding = sharding_along(0, rows.shape, self.mesh)
        return jax.make_array_from_callback(rows.shape, sharding, lambda index: rows[index])


def sharding_along(axis: int, shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """Returns the sharding of `axis` over as many of the mesh's axes as divide it."""
    names = []
    shards = 1
    for name, size in mesh.shape.items():
        if shape[axis] % (shards * size) == 0:
            names.append(name)
            shards *= size
    leading = [None] * axis
    return NamedSharding(mesh, PartitionSpec(*leading, tuple(names) or None))
