"""The Orbax type handler that writes plain, flat and ragged arrays in their logical shape."""

import asyncio
import collections
import contextlib
import json
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from orbax.checkpoint import future
from orbax.checkpoint.type_handlers import ParamInfo

from shardax import distributed
from shardax.aliases import Tree
from shardax.errors import CheckpointError, ShardaxError
from shardax.geometry.box import Box, Shape
from shardax.io.files.publisher import check_shared
from shardax.io.formats import checksums
from shardax.io.formats.orbax import deprecated_calls
from shardax.io.formats.orbax.chunk_grid import Chunk, Fragment, plan_chunks
from shardax.io.formats.orbax.seal import PART_PREFIX
from shardax.io.formats.orbax.stored_arrays import cause_of
from shardax.io.transfer.exchange import exchange
from shardax.io.transfer.pipeline import Pipeline
from shardax.io.transfer.read_path import read_box
from shardax.io.views.view import View
from shardax.layouts.buffers import host_copy, is_host_memory, lies_in, shards_by_rank, unshared
from shardax.layouts.flat_array import FlatArray, buffer_of, is_key_dtype, placement_of
from shardax.layouts.placement import Placement
from shardax.layouts.reshard import move

_BUDGET = 1 << 30  # half of it is for encoded chunks, which wait in memory until they are on disk
_FAILED_FILE = "_SHARDAX_GIVEN_UP"  # an empty file, by which a process that has failed stops the others


@dataclass(eq=False)
class Snapshot:
    """This process's part of one array. It is no pytree node, or Orbax would open it.

    Attributes:
        shards: The buffer of each rank of this process that fills a chunk.
        received: The fragments that other processes have sent, by their boxes.
        source: A view of another checkpoint, which is read chunk by chunk in place of `shards`.
        on_read: Is called with the bytes of each of those chunks.
    """

    shape: Shape
    dtype: np.dtype
    chunk_shape: Shape
    chunks: tuple[Chunk, ...]
    shards: dict[int, jax.Array | np.ndarray] = field(default_factory=dict)
    received: dict[Box, np.ndarray] = field(default_factory=dict)
    source: View | None = None
    on_read: Callable[[int], None] = lambda nbytes: None

    @property
    def nbytes(self) -> int:
        """For Orbax's logs."""
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def values(self, fragment: Fragment) -> np.ndarray:
        if fragment.box in self.received:
            return self.received[fragment.box]
        return fragment.piece.window(np.asarray(self.shards[fragment.rank]), fragment.box)

    def assembled(self, chunk: Chunk) -> np.ndarray:
        """Returns the values of a chunk that this process writes."""
        if self.source is not None:
            self.on_read(chunk.box.size * self.dtype.itemsize)
            return read_box(self.source, chunk.box)
        if len(chunk.fragments) == 1:
            return self.values(chunk.fragments[0])
        values = np.empty(chunk.box.sizes, self.dtype)
        for fragment in chunk.fragments:
            values[fragment.box.relative_to(chunk.box).slices] = self.values(fragment)
        return values


class NumberSnapshot(Snapshot):
    """A Python number, which stock Orbax restores as one."""


def snapshot_of(array: Tree, name: str, on_read: Callable[[int], None] = lambda nbytes: None) -> Snapshot:
    """Begins to copy this process's part of a plain or flat array to the host. A view stays where it is."""
    if isinstance(array, View):
        grid = plan_chunks(Placement(array.shape), array.dtype.itemsize, (0,))
        return Snapshot(array.shape, array.dtype, *grid, source=array, on_read=on_read)
    kind = Snapshot
    if not hasattr(array, "dtype"):
        if isinstance(array, (int, float)):
            kind = NumberSnapshot
        array = np.asarray(array)
    if isinstance(buffer_of(array), (jax.ShapeDtypeStruct, jax.core.Tracer)):
        raise CheckpointError(f"{name} is abstract or traced. Save real arrays, outside jit.")
    if is_key_dtype(array.dtype):
        array = jax.random.key_data(array)
    placement = placement_of(array)
    buffer = buffer_of(array)
    if isinstance(array, FlatArray) and not (isinstance(buffer, jax.Array) and lies_in(buffer, placement)):
        with distributed.collectively():
            buffer = move(array, placement)  # a user's `jit` or `device_get` has taken it out of its layout
    chunk_shape, chunks = plan_chunks(placement, buffer.dtype.itemsize, _processes(placement, name))
    me = jax.process_index()
    needed = {fragment.rank for chunk in chunks for fragment in chunk.fragments if fragment.process == me}
    shards: dict[int, jax.Array | np.ndarray] = {}
    if isinstance(buffer, jax.Array):
        for rank, shard in shards_by_rank(buffer, placement).items():
            if rank not in needed:
                continue
            own = unshared(shard)
            if not is_host_memory(buffer):
                own.copy_to_host_async()
            shards[rank] = own
    else:
        shards = {rank: np.array(buffer) for rank in needed}  # a copy, as the caller may go on to change it
    return kind(placement.shape, buffer.dtype, chunk_shape, chunks, shards)


def settle(snapshots: Sequence[Snapshot], *, in_background: bool) -> None:
    """Waits for the copies, and brings each chunk's parts to its writer.

    While a save runs `in_background`, devices may donate their buffers, so it keeps no view of them.
    """
    outgoing = collections.defaultdict(list)
    me = jax.process_index()
    for number, snapshot in enumerate(snapshots):
        for rank, shard in snapshot.shards.items():
            snapshot.shards[rank] = host_copy(shard) if in_background else np.asarray(shard)
        for chunk in snapshot.chunks:
            for fragment in chunk.fragments:
                if fragment.process == me and chunk.writer != me:
                    outgoing[chunk.writer].append((number, fragment.box, snapshot.values(fragment)))
    for number, box, values in exchange(outgoing):
        snapshots[number].received[box] = values


class LogicalWriter(ocp.type_handlers.NumpyHandler):
    """Writes snapshots. It inherits the type name of NumPy arrays, so that stock Orbax reads them."""

    async def serialize(
        self, values: Sequence[Snapshot], infos: Sequence[ParamInfo], args: object = None
    ) -> Sequence[future.Future]:
        """Writes in the background."""
        return [future.CommitFutureAwaitingContractedSignals(_write_all(values, infos), name="shardax")]


class NumberWriter(LogicalWriter):
    """Writes snapshots of Python numbers, under the type name that stock Orbax gives those."""

    def typestr(self) -> str:
        return str(ocp.type_handlers.ScalarHandler().typestr())


def tree_handler(**options: bool) -> ocp.PyTreeCheckpointHandler:
    """Returns the stock handler with its `options`, for trees of snapshots and strings."""
    handlers = ocp.type_handlers
    registry = handlers.create_type_handler_registry(
        (NumberSnapshot, NumberWriter()),
        (Snapshot, LogicalWriter()),
        (str, handlers.StringHandler()),
        # These serve `metadata` alone.
        (int, handlers.ScalarHandler()),
        (jax.Array, handlers.ArrayHandler(array_metadata_store=None)),
    )
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options)


def _processes(placement: Placement, name: str) -> tuple[int, ...]:
    """Returns the process of each rank. What is on no mesh counts as equal in all, and the first writes it."""
    if placement.mesh is None:
        return (0,)
    processes = tuple(device.process_index for device in placement.devices)
    if len(set(processes)) == 1 and jax.process_count() > 1:
        raise CheckpointError(
            f"{name} lies on a mesh within one of {jax.process_count()} processes, which would overwrite "
            "each other's copies. Move it to a mesh that they share, with sx.shard."
        )
    return processes


async def _write_all(snapshots: Sequence[Snapshot], infos: Sequence[ParamInfo]) -> None:
    for info in infos:
        await info.await_path_creation()
    folder = infos[0].parent_dir
    if "://" not in str(folder):
        check_shared(folder.exists, str(folder))
    try:
        await asyncio.to_thread(_write_chunks, snapshots, infos)
    except (ValueError, OSError) as error:
        if jax.process_count() > 1:
            with contextlib.suppress(OSError):
                (folder / _FAILED_FILE).touch()
        if isinstance(error, ShardaxError):  # of a source that is being converted
            raise
        raise OSError(cause_of(error)) from error
    finally:
        for snapshot in snapshots:  # Orbax keeps the tree until its next save
            snapshot.shards = {}
            snapshot.received = {}


def _write_chunks(snapshots: Sequence[Snapshot], infos: Sequence[ParamInfo]) -> None:
    """Writes this process's chunks, and then a file with their checksums."""
    me = jax.process_index()
    folder = infos[0].parent_dir
    arrays = []
    for snapshot, info in zip(snapshots, infos, strict=True):
        # Whoever writes to an array creates it. An empty one falls to the first process.
        writers = {chunk.writer for chunk in snapshot.chunks} or {0}
        if me in writers:
            arrays.append((snapshot, info.name, _create(snapshot, info)))
    sums: dict[str, dict[int, str]] = {}
    checked_at = time.monotonic()
    with Pipeline(_BUDGET) as pipeline:
        pipeline.follow([creation for _, _, creation in arrays], 0)
        pipeline.drain()
        for snapshot, name, creation in arrays:
            store = creation.result()
            if not snapshot.chunks and store.spec().to_json()["driver"] == "zarr":
                # Orbax takes an array without any chunk for a failed save. This one is never read.
                assert store.kvstore is not None
                pipeline.follow([store.kvstore.write("0", b"")], 0)
            own_chunks = [chunk for chunk in snapshot.chunks if chunk.writer == me]
            for chunk in own_chunks:
                if jax.process_count() > 1 and time.monotonic() > checked_at + 1:
                    checked_at = time.monotonic()
                    if (folder / _FAILED_FILE).exists():
                        return
                values = snapshot.assembled(chunk)
                pipeline.make_room(values.nbytes)
                write = store[chunk.box.slices].write(values, can_reference_source_data_indefinitely=True)
                pipeline.follow([write.commit], values.nbytes)
                number = checksums.chunk_number(chunk.box, snapshot.chunk_shape, snapshot.shape)
                sums.setdefault(name, {})[number] = checksums.of_values(values)
    (folder / f"{PART_PREFIX}{secrets.token_hex(8)}").write_text(json.dumps(sums))


def _create(snapshot: Snapshot, info: ParamInfo) -> "ts.Future[ts.TensorStore]":
    spec = deprecated_calls.write_spec(
        info, snapshot.shape, snapshot.chunk_shape, snapshot.dtype, jax.process_index()
    )
    return ts.open(ts.Spec(spec), create=True, open=True, context=info.ts_context)
