"""Moving one array to another placement by sending only the overlaps.

Memory that the host can address is copied with NumPy. Otherwise each source device cuts out one
message for each receiver, and each receiver joins its messages; between processes they travel by
`ppermute`. No step holds more than a device's old shard, its new one and its messages.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from shardax import distributed
from shardax.geometry.box import Box, Shape
from shardax.layouts import buffers
from shardax.layouts.device_casts import narrowed
from shardax.layouts.flat_array import LeafValue, buffer_of, is_key_dtype, placement_of
from shardax.layouts.host_memory import on_device
from shardax.layouts.overlaps import Overlap, overlaps
from shardax.layouts.placement import Piece, Placement

Route = tuple[int, int]  # source rank, target rank


def move(array: LeafValue, target: Placement) -> jax.Array:
    """Returns the buffer that holds a plain, flat or host `array` in `target`. Every process must call it."""
    buffer = buffer_of(array)
    with jax.set_mesh(None):
        if not isinstance(buffer, jax.Array):
            source = placement_of(array)
            values = narrowed(np.asarray(buffer))
            return _through_host(buffers.host_shards(values, source), source, target, values.dtype)
        if is_key_dtype(buffer.dtype):
            data = jax.random.key_data(buffer)
            moved = move(data, Placement(data.shape, target.sharding))
            return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(buffer))
        source = placement_of(array)
        if source.flat is not None and not buffers.lies_in(buffer, source):  # a user's `jit` has moved it
            buffer = move(buffer, Placement(source.buffer_shape, source.buffer_sharding))
        is_same = source == target or not (source.is_padded or target.is_padded)
        if is_same and buffer.sharding == target.buffer_sharding and buffer.committed:
            return buffer
        shards = buffers.shards_by_rank(buffer, source)
        # Every process may have its own copy, as with a freshly built model. If the array is on a mesh within
        # one process, only the other processes can tell whether they have one too.
        is_local = buffer.is_fully_addressable
        goes_to_all = distributed.spans_processes(target.mesh)
        if source.mesh is not None and goes_to_all and _is_in_one_process(source):
            (is_local,) = distributed.holds_everywhere([is_local])
        if is_local and buffers.is_host_memory(buffer):
            views = {rank: np.asarray(shard) for rank, shard in shards.items()}
            return _through_host(views, source, target, buffer.dtype)
        shards = {rank: on_device(shard) for rank, shard in shards.items()}
        return _between_devices(shards, source, target, buffer.dtype, is_local)


def _through_host(
    shards: dict[int, np.ndarray], source: Placement, target: Placement, dtype: np.dtype
) -> jax.Array:
    groups = buffers.local_shards(target)
    arrays: dict[int, jax.Array] = {}
    for ranks, contents in zip(groups, overlaps(source, target, (ranks[0] for ranks in groups)), strict=True):
        buffer = buffers.local_buffer(target, ranks[0], dtype)
        for overlap in contents:
            values = overlap.source.window(shards[overlap.holders[0]], overlap.box)
            overlap.target.window(buffer, overlap.box)[...] = values
        arrays |= buffers.put_replicas(buffer, target, ranks)
    return buffers.global_buffer(arrays, target, dtype)


def _is_in_one_process(placement: Placement) -> bool:
    return len({device.process_index for device in placement.devices}) == 1


def _between_devices(
    shards: dict[int, jax.Array], source: Placement, target: Placement, dtype: np.dtype, is_local: bool
) -> jax.Array:
    """Moves the shards by messages. With `is_local`, this process has the whole array and needs no other."""
    receivers = target.local_ranks() if is_local else range(target.ranks)
    routes: dict[Route, list[Overlap]] = {}
    for rank, contents in zip(receivers, overlaps(source, target, receivers), strict=True):
        for overlap in contents:
            sender = _nearest(overlap.holders, source, target, rank)
            routes.setdefault((sender, rank), []).append(overlap)

    messages: dict[Route, jax.Array] = {}
    remote = {}
    if not is_local:
        remote = {route: routes[route] for route in routes if _crosses_processes(route, source, target)}
    for route, contents in routes.items():
        if route[0] in shards and route not in remote:
            message = pack(shards[route[0]], tuple(contents), sum(overlap.box.size for overlap in contents))
            messages[route] = jax.device_put(message, target.devices[route[1]])
    for batch in _rounds(list(remote)):
        messages |= _exchange({route: remote[route] for route in batch}, shards, source, target, dtype)

    arrays = {}
    for rank in target.local_ranks():
        incoming = [route for route in routes if route[1] == rank]
        if incoming:
            by_message = tuple(tuple(routes[route]) for route in incoming)
            values = unpack([messages.pop(route) for route in incoming], by_message, target.local_shape)
        else:
            values = np.zeros(target.local_shape, dtype)
        arrays[rank] = buffers.put_on_rank(values, target, rank)
    return buffers.global_buffer(arrays, target, dtype)


def _nearest(holders: tuple[int, ...], source: Placement, target: Placement, rank: int) -> int:
    """Returns the replica to send from: the receiver itself, else one in its process, spread over those."""
    receiver = target.devices[rank]
    if len(holders) == 1 or receiver is None:
        return holders[0]
    same_device = [holder for holder in holders if source.devices[holder] == receiver]
    same_process = [
        holder for holder in holders if source.devices[holder].process_index == receiver.process_index
    ]
    candidates = same_device or same_process or holders
    return candidates[rank % len(candidates)]


def _crosses_processes(route: Route, source: Placement, target: Placement) -> bool:
    return source.devices[route[0]].process_index != target.devices[route[1]].process_index


def _rounds(routes: Sequence[Route]) -> list[list[Route]]:
    """Groups the routes into rounds, in which each device sends at most one message and receives at most one."""
    rounds: list[dict[int, int]] = []  # from sender to receiver
    receivers: list[set[int]] = []
    for sender, receiver in routes:
        for pairs, busy in zip(rounds, receivers, strict=True):
            if sender not in pairs and receiver not in busy:
                pairs[sender] = receiver
                busy.add(receiver)
                break
        else:
            rounds.append({sender: receiver})
            receivers.append({receiver})
    return [list(pairs.items()) for pairs in rounds]


def _exchange(
    routes: dict[Route, list[Overlap]],
    shards: dict[int, jax.Array],
    source: Placement,
    target: Placement,
    dtype: np.dtype,
) -> dict[Route, jax.Array]:
    """Sends one round of messages between processes, all padded to the longest, and returns those received here."""
    ends = {route: (source.devices[route[0]], target.devices[route[1]]) for route in routes}
    devices = sorted({*source.devices, *target.devices}, key=lambda device: (device.process_index, device.id))
    local_devices = [device for device in devices if device.process_index == jax.process_index()]
    if not local_devices:
        return {}
    length = max(sum(overlap.box.size for overlap in contents) for contents in routes.values())
    outgoing = {}
    for (sender, _), contents in routes.items():
        if sender in shards:
            outgoing[source.devices[sender]] = pack(shards[sender], tuple(contents), length)
    for device in local_devices:
        if device not in outgoing:
            outgoing[device] = jnp.zeros(length, dtype, device=make_single_device_sharding(device))
    arrays = [outgoing[device] for device in local_devices]
    sharding = NamedSharding(Mesh(np.array(devices), ("device",)), PartitionSpec("device"))
    sent = jax.make_array_from_single_device_arrays((length * len(devices),), sharding, arrays)
    position = {device: index for index, device in enumerate(devices)}
    pairs = tuple((position[sender], position[receiver]) for sender, receiver in ends.values())
    received = {shard.device: shard.data for shard in _permute(sent, sharding, pairs).addressable_shards}
    return {route: received[receiver] for route, (_, receiver) in ends.items() if receiver in received}


@functools.partial(jax.jit, static_argnums=(1, 2))
def _permute(messages: jax.Array, sharding: NamedSharding, pairs: tuple[tuple[int, int], ...]) -> jax.Array:
    send = functools.partial(jax.lax.ppermute, axis_name="device", perm=pairs)
    return jax.shard_map(send, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)(messages)


# Both halves use static slices and concatenation alone: a dynamic index would be 32 bits wide.


@functools.partial(jax.jit, static_argnums=(1, 2))
def pack(shard: jax.Array, contents: tuple[Overlap, ...], length: int) -> jax.Array:
    """Returns the values of the overlaps, one after another, padded to `length`."""
    runs = []
    for overlap in contents:
        piece = overlap.source
        inner = overlap.box.relative_to(overlap.source.box)
        held = jax.lax.slice_in_dim(shard.reshape(piece.rows, -1), piece.start, piece.stop, axis=1)
        runs.append(jax.lax.slice(held.reshape(piece.box.sizes), inner.offsets, inner.ends).ravel())
    return jnp.pad(jnp.concatenate(runs), (0, length - sum(run.size for run in runs)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def unpack(messages: list[jax.Array], contents: tuple[tuple[Overlap, ...], ...], shape: Shape) -> jax.Array:
    """Returns a device's zero-padded buffer, from the messages that fill its pieces."""
    blocks: dict[Piece, list[tuple[Box, jax.Array]]] = {}
    for message, carried in zip(messages, contents, strict=True):
        ends = itertools.accumulate(overlap.box.size for overlap in carried)
        for overlap, end in zip(carried, ends, strict=True):
            values = jax.lax.slice_in_dim(message, end - overlap.box.size, end).reshape(overlap.box.sizes)
            blocks.setdefault(overlap.target, []).append((overlap.box, values))
    pieces = sorted(blocks, key=lambda piece: piece.start)
    rows = jnp.concatenate([_joined(blocks[piece]).reshape(piece.rows, -1) for piece in pieces], axis=1)
    length = int(np.prod(shape, dtype=np.int64)) // rows.shape[0]
    return jnp.pad(rows, ((0, 0), (0, length - rows.shape[1]))).reshape(shape)


def _joined(blocks: list[tuple[Box, jax.Array]]) -> jax.Array:
    """Joins blocks that tile a box into one array. Some plane always separates them, as both layouts nest."""
    if len(blocks) == 1:
        return blocks[0][1]
    for axis in range(blocks[0][1].ndim):
        groups: list[list[tuple[Box, jax.Array]]] = []
        reach = 0
        for block in sorted(blocks, key=lambda block: block[0].offsets[axis]):
            if not groups or block[0].offsets[axis] >= reach:
                groups.append([])
            groups[-1].append(block)
            reach = max(reach, block[0].ends[axis])
        if len(groups) > 1:
            return jnp.concatenate([_joined(group) for group in groups], axis=axis)
    raise AssertionError("the overlaps of two placements do not tile a piece")
