"""Reducing a live array where it lies. Each device counts its own boxes, so padding never counts."""

import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax import distributed
from shardax.aliases import Tree
from shardax.errors import ConfigError
from shardax.geometry.box import Box, Shape, chunks
from shardax.inspection.tallies import BINS, Tally, channels_of, peaks_of, tally_of
from shardax.io.transfer.progress import Progress, reporter
from shardax.layouts import buffers
from shardax.layouts.ambient_mesh import without_mesh
from shardax.layouts.flat_array import FlatArray, buffer_of, is_key_dtype, placement_of
from shardax.layouts.host_memory import on_device
from shardax.layouts.placement import Piece, spec_of
from shardax.layouts.targets import current_layout, is_abstract
from shardax.layouts.tree_moves import shard
from shardax.layouts.trees import flatten
from shardax.quant.dense_values import dequantize
from shardax.quant.packed import PackedArray

Live = jax.Array | np.ndarray | FlatArray | PackedArray

_VALUES_AT_ONCE = 1 << 26  # on a device
_MAGNITUDE_BITS = 0x7FFFFFFF


class _Reduction(NamedTuple):
    """What a device computes of one box. `total` and `norm` are of the finite values divided by `unit`."""

    nans: jax.Array
    infinities: jax.Array
    zeros: jax.Array
    histogram: jax.Array
    least: jax.Array
    greatest: jax.Array
    unit: jax.Array
    total: jax.Array
    norm: jax.Array
    peaks: list[jax.Array]


def arrays_of(tree: Tree) -> dict[str, Live]:
    """Returns the arrays and numbers of a tree by their paths, and PRNG keys as their data, as a save stores them."""
    arrays = {}
    for leaf in flatten(tree)[0]:
        value = leaf.value if hasattr(leaf.value, "dtype") else np.asarray(leaf.value)
        if is_key_dtype(value.dtype) and not is_abstract(value):
            value = jax.random.key_data(value)
        if leaf.path in arrays:
            raise ConfigError(f"Two arrays have the path {leaf.path!r}. Rename one of them.")
        arrays[leaf.path or "value"] = value
    if not arrays:
        raise ConfigError(
            f"Expected a checkpoint or a tree of arrays, but found no array in {type(tree).__name__}."
        )
    return arrays


def live_tallies(arrays: Mapping[str, Live], progress: Progress) -> dict[str, Tally]:
    """Returns the tally of each array. Every process that holds a part of one must make the same call."""
    tallies = {}
    across_processes = []
    done = 0
    with reporter(progress, sum(map(_nbytes, arrays.values())), "Reducing") as report, without_mesh():
        for name, array in arrays.items():
            values = dense(array, name)
            tallies[name] = _of_own_pieces(values)
            if not getattr(buffer_of(values), "is_fully_addressable", True):
                across_processes.append(name)
            done += _nbytes(array)
            report(done, name)
    if across_processes:
        own = json.dumps([tallies[name].to_json() for name in across_processes])
        of_processes = map(json.loads, distributed.exchange(own))
        for name, *parts in zip(across_processes, *of_processes, strict=True):
            tallies[name] = sum(map(Tally.from_json, parts), Tally())
    return tallies


def dense(array: Live, name: str) -> jax.Array | np.ndarray | FlatArray:
    """Returns `array`, or if it is packed its values in float32, split over the same devices."""
    if is_abstract(array) or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(array)):
        raise ConfigError(
            f"{name!r} has a shape but no values here. Load the model, or return the arrays from the jitted step."
        )
    if not isinstance(array, PackedArray):
        return array
    weight = array.plain()
    flat, sharding = current_layout(weight)
    if flat is not None and isinstance(sharding, jax.sharding.NamedSharding):
        weight = shard(weight, _by_outputs(weight, sharding.mesh.shape), mesh=sharding.mesh)
    return dequantize(jax.tree.map(on_device, weight), jnp.float32)


def own_pieces(
    array: jax.Array | np.ndarray | FlatArray, owned: bool
) -> Iterator[tuple[Piece, jax.Array | np.ndarray]]:
    """Yields this process's pieces with their shards, which are NumPy's where that copies nothing.

    With `owned`, a piece that several processes hold goes to just one of them.
    """
    buffer = buffer_of(array)
    if not isinstance(buffer, jax.Array) or buffers.is_host_memory(buffer):
        yield from buffers.host_pieces(array, owned=owned)
        return
    placement = placement_of(array)
    if placement.mesh is not None and not buffers.lies_in(buffer, placement):
        buffer = jax.device_put(buffer, placement.buffer_sharding)
    shards = buffers.shards_by_rank(buffer, placement)
    for replicas in placement.replicas.values():
        candidates = replicas[:1] if owned else replicas
        local = [rank for rank in candidates if rank in shards]
        if local:
            for piece in placement.pieces(local[0]):
                yield piece, shards[local[0]]


def _nbytes(array: Live) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _by_outputs(weight: PackedArray, mesh_shape: Mapping[str, int]) -> jax.sharding.PartitionSpec:
    """Returns a layout in which each device has whole columns, which it can decode by itself."""
    outputs = weight.ndim - (2 if weight.transposed else 1)
    axes: list[str] = []
    left = weight.shape[outputs]
    for axis, size in mesh_shape.items():
        if left % size == 0:
            axes.append(axis)
            left //= size
    unsplit = ((),) * outputs
    return spec_of((*unsplit, tuple(axes)))


def _of_own_pieces(array: jax.Array | np.ndarray | FlatArray) -> Tally:
    tally = Tally()
    started = []  # all devices work before the first is awaited
    for piece, held in own_pieces(array, owned=True):
        if isinstance(held, np.ndarray) or held.dtype.itemsize > 4:
            tally += tally_of(piece.view(np.asarray(held)), piece.box.offsets)
            continue
        values = piece.view(held)
        for box in chunks(piece.box, _VALUES_AT_ONCE):
            started.append((box, _reduced(values, box.relative_to(piece.box).offsets, box.sizes)))
    for box, reduction in started:
        tally += _finished(box, jax.device_get(reduction))
    return tally


@functools.partial(jax.jit, static_argnums=2)
def _reduced(piece: jax.Array, offsets: Shape, sizes: Shape) -> _Reduction:
    values = lax.dynamic_slice(piece, offsets, sizes).astype(jnp.float32)
    # By their bits, since an accelerator takes the smallest numbers for zeros.
    magnitudes = lax.bitcast_convert_type(values, jnp.uint32) & _MAGNITUDE_BITS
    is_finite = jnp.isfinite(values)
    nans = jnp.isnan(values).sum()
    infinities = jnp.isinf(values).sum()
    zeros = (magnitudes == 0).sum()
    histogram = jnp.zeros(BINS, jnp.int32).at[magnitudes >> 23].add(1, mode="drop")

    least = values.min(where=is_finite, initial=jnp.inf)
    greatest = values.max(where=is_finite, initial=-jnp.inf)
    unit = jnp.clip(jnp.maximum(-least, greatest), 2.0**-100, 2.0**100)  # so that no square overflows
    scaled = jnp.where(is_finite, values / unit, 0)
    total = scaled.sum()
    norm = jnp.linalg.norm(scaled.ravel())
    peaks = peaks_of(magnitudes)
    return _Reduction(nans, infinities, zeros, histogram, least, greatest, unit, total, norm, peaks)


def _finished(box: Box, reduction: _Reduction) -> Tally:
    """Returns the tally of a box from its reduction, which has been copied to the host."""
    zeros = int(reduction.zeros)
    unit = float(reduction.unit)
    histogram = np.array(reduction.histogram, np.int64)
    histogram[0] -= zeros
    peaks = [np.asarray(peak).view(np.float32) for peak in reduction.peaks]
    return Tally(
        count=box.size,
        nans=int(reduction.nans),
        infinities=int(reduction.infinities),
        zeros=zeros,
        total=unit * float(reduction.total),
        norm=unit * float(reduction.norm),
        least=float(reduction.least),
        greatest=float(reduction.greatest),
        histogram=histogram,
        channels=channels_of(peaks, box.offsets),
    )
