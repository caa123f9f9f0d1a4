"""Sending values between the processes that work together, through one device of each."""

import functools
import pickle
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from shardax import distributed

_UNIT = 1024  # lengths travel as 32-bit integers, so they count these


def exchange(outgoing: Mapping[int, list[Any]]) -> list[Any]:
    """Returns the items that all processes, this one included, have listed for this one. Every process must call it."""
    count = distributed.process_count()
    me = distributed.process_index()
    received = list(outgoing.get(me, ()))
    if count == 1:
        return received
    messages = {(to - me) % count: pickle.dumps(items) for to, items in outgoing.items() if to != me}
    lengths = np.array([-(-len(messages.get(distance, b"")) // _UNIT) for distance in range(count)], np.int32)
    with distributed.collectively(), jax.set_mesh(None):
        lengths = distributed.from_each_process(lengths)
        # Messages that go equally far travel together. Padding them to a power of two spares compilations.
        for distance in np.flatnonzero(lengths.any(axis=0)).tolist():
            width = _UNIT << (int(lengths[:, distance].max()) - 1).bit_length()
            row = np.frombuffer(messages.pop(distance, b"").ljust(width, b"\0"), np.uint8)
            rows = distributed.row_of_each_process(row)
            arrived = np.asarray(_shifted(rows, rows.sharding, distance).addressable_data(0))
            if lengths[(me - distance) % count, distance]:
                received += pickle.loads(arrived[0].data)
    return received


@functools.partial(jax.jit, static_argnums=(1, 2))
def _shifted(rows: jax.Array, sharding: NamedSharding, distance: int) -> jax.Array:
    routes = [(sender, (sender + distance) % len(rows)) for sender in range(len(rows))]
    send = functools.partial(jax.lax.ppermute, axis_name=distributed.PROCESS_AXIS, perm=routes)
    return jax.shard_map(send, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)(rows)
