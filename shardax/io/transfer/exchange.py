"""Sending bytes between processes, through one device of each."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_AXIS = "process"


def exchange(
    outgoing: Mapping[int, np.ndarray], sizes: Mapping[tuple[int, int], int]
) -> dict[int, np.ndarray]:
    """The bytes that each other process sends to this one. Every process must call it.

    Args:
        outgoing: This process's uint8 message for each receiver.
        sizes: The length of every message, by sender and receiver. It is the same in every process.
    """
    if not sizes:
        return {}
    count, me = jax.process_count(), jax.process_index()
    devices = [jax.local_devices(process_index=process)[0] for process in range(count)]
    sharding = NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS))
    # Messages that go equally far travel together, padded to the longest.
    rounds: dict[int, list[tuple[int, int]]] = {}
    for sender, receiver in sorted(sizes):
        rounds.setdefault((receiver - sender) % count, []).append((sender, receiver))
    with jax.set_mesh(None):
        sent = []
        for distance, routes in rounds.items():
            row = np.zeros((1, max(sizes[route] for route in routes)), np.uint8)
            if (message := outgoing.get((me + distance) % count)) is not None:
                row[0, : message.size] = message
            local = [jax.device_put(row, devices[me])]
            sent.append(jax.make_array_from_single_device_arrays((count, row.shape[1]), sharding, local))
        received = _permute(sent, sharding, tuple(map(tuple, rounds.values())))
        rows = [np.asarray(array.addressable_data(0))[0] for array in received]
    senders = ((me - distance) % count for distance in rounds)
    return {
        sender: row[: sizes[sender, me]]
        for sender, row in zip(senders, rows, strict=True)
        if (sender, me) in sizes
    }


@functools.partial(jax.jit, static_argnums=(1, 2))
def _permute(
    rows: list[jax.Array], sharding: NamedSharding, rounds: tuple[tuple[tuple[int, int], ...], ...]
) -> list[jax.Array]:
    def send(rows: list[jax.Array]) -> list[jax.Array]:
        return [jax.lax.ppermute(row, _AXIS, routes) for row, routes in zip(rows, rounds, strict=True)]

    return jax.shard_map(send, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)(rows)
