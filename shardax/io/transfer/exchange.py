"""Sending values between the processes that work together, through one device of each."""

import functools
import pickle
from collections.abc import Mapping
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding

from shardax import distributed

Item = TypeVar("Item")

_UNIT = 1024  # lengths travel as 32-bit integers, so they count units of this many bytes


def exchange(outgoing: Mapping[int, list[Item]]) -> list[Item]:
    """Sends each process the items under its index, and returns those sent to this one. Every process must call it."""
    count = distributed.process_count()
    me = distributed.process_index()
    received = list(outgoing.get(me, ()))
    if count == 1:
        return received
    # By how many places further on their receiver is, in a ring of the processes.
    messages = {
        (receiver - me) % count: pickle.dumps(items) for receiver, items in outgoing.items() if receiver != me
    }
    lengths = np.array([-(-len(messages.get(distance, b"")) // _UNIT) for distance in range(count)], np.int32)
    with distributed.collectively(), jax.set_mesh(None):
        lengths = distributed.from_each_process(lengths)  # [sender, distance]
        # Messages that go equally far travel together. Padding them to a power of two spares compilations.
        for distance in np.flatnonzero(lengths.any(axis=0)).tolist():
            longest = int(lengths[:, distance].max())
            width = _UNIT << (longest - 1).bit_length()
            row = np.frombuffer(messages.pop(distance, b"").ljust(width, b"\0"), np.uint8)
            rows = distributed.row_of_each_process(row)
            arrived = np.asarray(_shifted(rows, rows.sharding, distance).addressable_data(0))
            sender = (me - distance) % count
            if lengths[sender, distance]:
                received += pickle.loads(arrived[0].data)
    return received


@functools.partial(jax.jit, static_argnums=(1, 2))
def _shifted(rows: jax.Array, sharding: NamedSharding, distance: int) -> jax.Array:
    routes = [(sender, (sender + distance) % len(rows)) for sender in range(len(rows))]
    send = functools.partial(jax.lax.ppermute, axis_name=distributed.PROCESS_AXIS, perm=routes)
    return jax.shard_map(send, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)(rows)
