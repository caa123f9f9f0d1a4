"""The Orbax type handler that writes plain, flat and ragged arrays in their logical shape."""

import asyncio
import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from orbax.checkpoint import future

from shardax.errors import CheckpointError
from shardax.geometry.box import Shape
from shardax.io.formats.orbax.chunk_grid import Chunk, Fragment, plan_chunks
from shardax.io.transfer.exchange import exchange
from shardax.io.transfer.read_path import read_box
from shardax.io.views.view import View
from shardax.layouts.buffers import is_host_memory, lies_in, shards_by_rank
from shardax.layouts.flat_array import FlatArray, buffer_of, placement_of
from shardax.layouts.placement import Placement
from shardax.layouts.reshard import move

# Encoded chunks wait in memory until they are on disk, so only so many bytes are begun at a time.
_BYTES_IN_FLIGHT = 512 << 20


@dataclass(frozen=True, eq=False)
class Logical:
    """An array to be stored. It is no pytree node, or Orbax would open it and store the padded buffer.

    A `View` is read chunk by chunk while it is written, and `on_read` is told the bytes of each.
    """

    array: Any
    on_read: Callable[[int], None] = lambda nbytes: None

    @property
    def nbytes(self) -> int:
        """For Orbax's logs."""
        return int(np.prod(self.array.shape)) * self.array.dtype.itemsize


@dataclass
class _Snapshot:
    """This process's part of one array, on its way to host memory."""

    shape: Shape
    dtype: np.dtype
    chunk_shape: Shape
    chunks: tuple[Chunk, ...]
    shards: dict[int, Any]
    received: dict[Fragment, np.ndarray] = field(default_factory=dict)

    def values(self, fragment: Fragment) -> np.ndarray:
        if fragment in self.received:
            return self.received[fragment]
        inner = fragment.box.relative_to(fragment.piece.box)
        return fragment.piece.view(self.shards[fragment.rank])[(*inner.slices, ...)]

    def assembled(self, chunk: Chunk) -> np.ndarray:
        if len(chunk.fragments) == 1:
            return self.values(chunk.fragments[0])
        values = np.empty(chunk.box.sizes, self.dtype)
        for fragment in chunk.fragments:
            values[fragment.box.relative_to(chunk.box).slices] = self.values(fragment)
        return values


@dataclass(kw_only=True)
class _Unread(_Snapshot):
    """An array that is still in another checkpoint."""

    source: Logical

    def assembled(self, chunk: Chunk) -> np.ndarray:
        values = read_box(self.source.array, chunk.box)
        self.source.on_read(values.nbytes)
        return values


class LogicalWriter(ocp.type_handlers.NumpyHandler):
    """Writes `Logical` leaves. It inherits the type name of NumPy arrays, so that stock Orbax reads them."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        """Takes the values off their devices, which may then donate them, and writes in the background."""
        with jax.set_mesh(None):
            snapshots = [_snapshot(value, info.name) for value, info in zip(values, infos, strict=True)]
            for snapshot in snapshots:
                snapshot.shards = {rank: np.asarray(shard) for rank, shard in snapshot.shards.items()}
        _send_shard_ends(snapshots)
        return [future.CommitFutureAwaitingContractedSignals(_write_all(snapshots, infos), name="shardax")]


def tree_handler(**options: bool) -> ocp.PyTreeCheckpointHandler:
    """The stock handler with its `options`, for trees whose arrays are `Logical`."""
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        (int, handlers.ScalarHandler()),
        (float, handlers.ScalarHandler()),
        (str, handlers.StringHandler()),
        (Logical, LogicalWriter()),
        # Unused, but Orbax warns without it.
        (jax.Array, handlers.ArrayHandler(array_metadata_store=None)),
    )
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options)


def not_saved(path: str, error: Exception) -> CheckpointError:
    """The error for a write that failed, as on a full disk."""
    cause = str(error).partition(" [")[0] or repr(error)  # TensorStore appends its whole spec
    return CheckpointError(f"{path} could not be saved: {cause}. What was saved before is unharmed.")


def _snapshot(value: Logical, name: str) -> _Snapshot:
    array = value.array
    if isinstance(array, View):
        chunk_shape, chunks = plan_chunks(Placement(array.shape), array.dtype.itemsize, (0,))
        return _Unread(array.shape, array.dtype, chunk_shape, chunks, {}, source=value)
    if isinstance(buffer_of(array), (jax.ShapeDtypeStruct, jax.core.Tracer)):
        raise CheckpointError(f"{name} is abstract or traced. Save real arrays, outside jit.")
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    placement = placement_of(array)
    buffer = buffer_of(array)
    if isinstance(array, FlatArray) and not (isinstance(buffer, jax.Array) and lies_in(buffer, placement)):
        buffer = move(array, placement)  # a user's `jit` or `device_get` has taken it out of its layout
    processes = _processes(placement, name)
    chunk_shape, chunks = plan_chunks(placement, buffer.dtype.itemsize, processes)
    me = jax.process_index()
    needed = {fragment.rank for chunk in chunks for fragment in chunk.fragments if fragment.process == me}
    if isinstance(buffer, jax.Array):
        shards: dict[int, Any] = {
            r: shard for r, shard in shards_by_rank(buffer, placement).items() if r in needed
        }
        for shard in () if is_host_memory(buffer) else shards.values():
            shard.copy_to_host_async()
    else:
        shards = {rank: np.array(buffer) for rank in needed}  # a copy, as the caller may go on to change it
    return _Snapshot(placement.shape, buffer.dtype, chunk_shape, chunks, shards)


def _processes(placement: Placement, name: str) -> tuple[int, ...]:
    """The process of each rank. What is on no mesh counts as equal in all, and the first writes it."""
    if placement.mesh is None:
        return (0,)
    processes = tuple(device.process_index for device in placement.devices)
    if len(set(processes)) == 1 and jax.process_count() > 1:
        raise CheckpointError(
            f"{name} lies on a mesh within one of {jax.process_count()} processes, which would overwrite "
            "each other's copies. Move it to a mesh that they share, with sx.shard."
        )
    return processes


def _send_shard_ends(snapshots: Sequence[_Snapshot]) -> None:
    """Brings each fragment to the process that writes its chunk, in one exchange for the whole tree."""
    routes: dict[tuple[int, int], list[tuple[_Snapshot, Fragment]]] = collections.defaultdict(list)
    for snapshot in snapshots if jax.process_count() > 1 else ():
        for chunk in snapshot.chunks:
            for fragment in chunk.fragments:
                if fragment.process != chunk.writer:
                    routes[fragment.process, chunk.writer].append((snapshot, fragment))
    me = jax.process_index()
    sizes = {
        route: sum(f.box.size * s.dtype.itemsize for s, f in fragments) for route, fragments in routes.items()
    }
    outgoing = {
        receiver: np.concatenate(
            [snapshot.values(fragment).ravel().view(np.uint8) for snapshot, fragment in fragments]
        )
        for (sender, receiver), fragments in routes.items()
        if sender == me
    }
    for sender, message in exchange(outgoing, sizes).items():
        start = 0
        for snapshot, fragment in routes[sender, me]:
            stop = start + fragment.box.size * snapshot.dtype.itemsize
            snapshot.received[fragment] = message[start:stop].view(snapshot.dtype).reshape(fragment.box.sizes)
            start = stop


async def _write_all(snapshots: Sequence[_Snapshot], infos: Sequence[Any]) -> None:
    try:
        await _write_chunks(snapshots, infos)
    except (ValueError, OSError) as error:
        raise not_saved(str(infos[0].parent_dir), error) from error


async def _write_chunks(snapshots: Sequence[_Snapshot], infos: Sequence[Any]) -> None:
    me = jax.process_index()
    # Whoever writes to an array creates it. An empty one falls to the first process.
    mine = [
        (snapshot, info)
        for snapshot, info in zip(snapshots, infos, strict=True)
        if me in ({chunk.writer for chunk in snapshot.chunks} or {0})
    ]
    stores = await asyncio.gather(*(_created(snapshot, info) for snapshot, info in mine))
    pending: collections.deque[tuple[Any, int]] = collections.deque()
    in_flight = 0
    try:
        for store, (snapshot, _) in zip(stores, mine, strict=True):
            for write, nbytes in _writes(store, snapshot):
                pending.append((write, nbytes))
                in_flight += nbytes
                while in_flight > _BYTES_IN_FLIGHT:
                    write, nbytes = pending.popleft()
                    await write
                    in_flight -= nbytes
    finally:
        # Even after a failure, nothing may still be writing when the caller clears up.
        outcomes = await asyncio.gather(*(write for write, _ in pending), return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome


async def _created(snapshot: _Snapshot, info: Any) -> ts.TensorStore:
    await info.await_path_creation()
    spec = ocp.type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=info.is_ocdbt_checkpoint,
        global_shape=snapshot.shape,
        local_shape=snapshot.chunk_shape,
        dtype=snapshot.dtype,
        process_index=jax.process_index() if info.is_ocdbt_checkpoint else None,
    )
    return await ts.open(ts.Spec(spec), create=True, open=True, context=info.ts_context)


def _writes(store: ts.TensorStore, snapshot: _Snapshot) -> Iterator[tuple[Any, int]]:
    """Begins each write as it is asked for, and gives its future and its bytes."""
    if not snapshot.chunks and store.spec().to_json()["driver"] == "zarr":
        # Orbax takes an array without any chunk for a failed save. This one is never read.
        assert store.kvstore is not None
        yield store.kvstore.write("0", b""), 0
    for chunk in snapshot.chunks:
        if chunk.writer == jax.process_index():
            values = snapshot.assembled(chunk)
            write = store[chunk.box.slices].write(values, can_reference_source_data_indefinitely=True)
            yield write.commit, values.nbytes
