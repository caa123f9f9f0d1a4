"""Quantizing one array.

The arithmetic is NumPy's wherever the array lives: XLA may turn a division into a product, and the
same weight must give the same bits on every device.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardax.errors import QuantizationError
from shardax.layouts.placement import splits_of
from shardax.quant.formats import WORD_BITS, Format, period
from shardax.quant.packed import PackedArray
from shardax.quant.scaling import divisor_for, rounded_to_nearest, scale_dtype
from shardax.quant.splits import Split
from shardax.quant.streams import pack

_TILE_VALUES = 1 << 17  # so that a tile's dozen passes stay in the cache
_TILE_ROWS = 256


def abstract_packed(
    shape: Sequence[int], dtype: DTypeLike, format: Format, *, name: str = "array"
) -> PackedArray:
    """Returns what `quantize_array` gives for a kernel `[..., in, out]`, with `ShapeDtypeStruct` parts."""
    if not isinstance(format, Format):
        raise QuantizationError(
            f"{name} cannot be quantized to {format!r}. Choose a format such as sx.IQ4() or sx.Affine(4, 64)."
        )
    if format.plain != format:
        raise QuantizationError(
            f"{name} cannot be quantized to {format!r}, whose scales are compressed. Choose {format.plain}."
        )
    if len(shape) < 2 or 0 in shape[-2:] or not jnp.issubdtype(dtype, jnp.floating):
        raise QuantizationError(
            f"{name} is {np.dtype(dtype)} {tuple(shape)}, but only a float kernel [..., in, out] can be "
            "quantized. Leave it dense."
        )
    *leading, inputs, outputs = shape
    multiple = format.group_size or period(format.bits)
    if inputs % multiple:
        raise QuantizationError(
            f"{name} {tuple(shape)} has {inputs} inputs, but {format} needs a multiple of {multiple}. "
            f"Choose a group size that divides {inputs}, or leave it dense."
        )
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    grouped = (*leading, format.groups(inputs), outputs)
    words = jax.ShapeDtypeStruct((*leading, inputs * format.bits // WORD_BITS, outputs), np.uint32)
    dtypes = format.part_dtypes(scale_dtype(format, dtype))
    parts = {part: jax.ShapeDtypeStruct(grouped, part_dtype) for part, part_dtype in dtypes.items()}
    if format.has_divisor:
        parts["divisor"] = jax.ShapeDtypeStruct((*leading, 1, outputs), np.float32)
    return PackedArray(words, format=format, dtype=dtype, **parts)  # type: ignore[arg-type]


def rows_scaled_together(format: Format, inputs: int) -> int:
    """Returns the length of the runs into which a column can be cut and each be quantized alone."""
    return inputs if format.group_size is None or format.has_divisor else format.group_size


def require_finite(low: np.ndarray, high: np.ndarray, name: str) -> None:
    """Raises unless these extremes of the weight `name` are finite."""
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        found = "NaN" if np.isnan(low).any() else "an infinity"
        raise QuantizationError(f"{name} holds {found}, which no format can store. Repair the weight first.")


def quantize_array(
    kernel: np.ndarray | jax.Array | jax.ShapeDtypeStruct, format: Format, *, name: str = "array"
) -> PackedArray:
    """Rounds `kernel` `[..., in, out]` to the nearest values of `format`. Errors call it `name`.

    A NumPy kernel gives NumPy parts. A JAX array gives parts on its devices, split as it is, each
    share quantized on its own. An abstract kernel gives abstract parts.
    """
    if isinstance(kernel, PackedArray):
        raise QuantizationError(f"{name} is packed already, as {kernel.format}. Dequantize it to requantize.")
    abstract = abstract_packed(kernel.shape, kernel.dtype, format, name=name)
    if isinstance(kernel, jax.ShapeDtypeStruct):
        return abstract
    if isinstance(kernel, jax.core.Tracer):
        on_host = functools.partial(_quantize_on_host, format=format, name=name)
        return jax.pure_callback(on_host, abstract, kernel, vmap_method="expand_dims")
    if not isinstance(kernel, jax.Array):
        return _quantize_on_host(kernel, format, name)
    if isinstance(kernel.sharding, NamedSharding):
        return _quantize_shares(kernel, kernel.sharding, abstract, name)
    packed = _quantize_on_host(kernel, format, name)
    return jax.device_put(packed, kernel.sharding if kernel.committed else None)


def _quantize_shares(
    kernel: jax.Array, sharding: NamedSharding, abstract: PackedArray, name: str
) -> PackedArray:
    """Quantizes each device's share of a sharded kernel on the host, and returns the parts on those devices."""
    split = Split(sharding.mesh, splits_of(sharding.spec, kernel.ndim))
    wanted = split.part_specs(abstract)
    if any(spec != wanted["words"] for spec in wanted.values()):  # a scale serves several devices' values
        split = Split(split.mesh, (*split.spec[:-2], (), split.spec[-1]))
        kernel = jax.device_put(kernel, split.sharding(split.spec))
    by_index: dict[str, PackedArray] = {}  # replicas are quantized once
    shares = []
    for shard in kernel.addressable_shards:
        index = str(shard.index)
        if index not in by_index:
            by_index[index] = _quantize_on_host(shard.data, abstract.format, name)
        shares.append(jax.device_put(by_index[index], shard.device).parts())
    parts = {}
    for part, like in abstract.parts().items():
        arrays = [share[part] for share in shares]
        array = jax.make_array_from_single_device_arrays(like.shape, split.sharding(split.spec), arrays)
        parts[part] = jax.device_put(array, split.sharding(wanted[part]))
    return abstract.with_parts(parts, sharding.update(spec=PartitionSpec(*sharding.spec)))


def _quantize_on_host(kernel: np.ndarray | jax.Array, format: Format, name: str) -> PackedArray:
    """Quantizes a kernel one tile at a time, into NumPy parts."""
    kernel = np.asarray(kernel)
    abstract = abstract_packed(kernel.shape, kernel.dtype, format, name=name)
    packed = jax.tree.map(lambda part: np.empty(part.shape, part.dtype), abstract)
    *leading, inputs, outputs = kernel.shape
    run = rows_scaled_together(format, inputs)
    rows = min(inputs, run * max(1, _TILE_ROWS // run))
    columns = max(16, _TILE_VALUES // rows)
    for *matrix, tile_row, tile_column in np.ndindex(*leading, -(-inputs // rows), -(-outputs // columns)):
        top = tile_row * rows
        span = slice(tile_column * columns, (tile_column + 1) * columns)
        tile = kernel[(*matrix, slice(top, top + rows), span)]
        for part, values in _quantize_tile(tile, format, abstract.dtype, name).items():
            whole = getattr(packed, part)
            start = top * whole.shape[-2] // inputs
            whole[(*matrix, slice(start, start + len(values)), span)] = values
    return packed


def _quantize_tile(tile: np.ndarray, format: Format, dtype: np.dtype, name: str) -> dict[str, np.ndarray]:
    """Returns the parts of a matrix `[in, out]`."""
    inputs, outputs = tile.shape
    parts = {}
    with np.errstate(over="ignore", invalid="ignore"):  # both are looked for, and raised by name
        values = tile.astype(np.float32, order="C")
        if format.has_divisor:
            require_finite(values.min(axis=0), values.max(axis=0), name)
            parts["divisor"] = divisor_for(values, format)
            values *= parts["divisor"]
        groups = values.reshape(format.groups(inputs), -1, outputs)
        low = groups.min(axis=1, keepdims=True)
        high = groups.max(axis=1, keepdims=True)
        require_finite(low, high, name)
        codes, scales, offsets = rounded_to_nearest(groups, low, high, format, scale_dtype(format, dtype))
        if not np.isfinite(scales.astype(np.float32)).all():
            raise QuantizationError(
                f"{name} spans {low.min():.3g} to {high.max():.3g}, which overflows its "
                f"{scales.dtype} scales. Leave it dense."
            )
    parts["words"] = pack(codes.reshape(tile.shape), format.bits, 0)
    parts["scales"] = scales[:, 0]
    if offsets is not None:
        parts["offsets"] = offsets[:, 0]
    return parts
