"""Quantizing one array.

The arithmetic is NumPy's wherever the array lives: XLA may turn a division into a product, and the
same weight must give the same bits on every device.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardax.errors import QuantizationError
from shardax.layouts.placement import splits_of
from shardax.quant.code_choice import QUANTIZABLE, rounded
from shardax.quant.formats import WORD_BITS, Format, period
from shardax.quant.packed import PackedArray
from shardax.quant.splits import Split
from shardax.quant.streams import pack

_TILE_VALUES = 1 << 17  # so that a tile's dozen passes stay in the cache
_TILE_ROWS = 256


def abstract_packed(
    shape: Sequence[int], dtype: DTypeLike, format: Format, *, name: str = "array"
) -> PackedArray:
    """What `quantize_array` gives for a kernel `[..., in, out]`, with `ShapeDtypeStruct` parts."""
    if not isinstance(format, QUANTIZABLE):
        raise QuantizationError(
            f"{name} cannot be quantized to {format!r}. Choose Affine(bits, group_size), Int4(group_size), "
            "Int8() or MXFP4()."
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
    dtypes = format.part_dtypes(_scale_dtype(dtype))
    parts = {part: jax.ShapeDtypeStruct(grouped, its) for part, its in dtypes.items()}
    return PackedArray(words, format=format, dtype=dtype, **parts)  # type: ignore[arg-type]


def quantize_array(kernel: Any, format: Format, *, name: str = "array") -> PackedArray:
    """`kernel` `[..., in, out]` in `format`, grouped along `in`. Errors call it `name`.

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


def _scale_dtype(source: np.dtype) -> np.dtype:
    return source if source.itemsize > 1 else np.dtype(np.float32)


def _quantize_shares(
    kernel: jax.Array, sharding: NamedSharding, abstract: PackedArray, name: str
) -> PackedArray:
    split = Split(sharding.mesh, splits_of(sharding.spec, kernel.ndim))
    wanted = split.part_specs(abstract)
    if wanted["scales"] != wanted["words"]:  # a group spans devices, so bring its values together
        split = Split(split.mesh, (*split.spec[:-2], (), split.spec[-1]))
        kernel = jax.device_put(kernel, split.sharding(split.spec))
    done: dict[str, PackedArray] = {}
    shares = []
    for shard in kernel.addressable_shards:
        if str(shard.index) not in done:
            done[str(shard.index)] = _quantize_on_host(shard.data, abstract.format, name)
        shares.append(jax.device_put(done[str(shard.index)], shard.device).parts())
    parts = {}
    for part, like in abstract.parts().items():
        arrays = [share[part] for share in shares]
        array = jax.make_array_from_single_device_arrays(like.shape, split.sharding(split.spec), arrays)
        parts[part] = jax.device_put(array, split.sharding(wanted[part]))
    return abstract.with_parts(parts, sharding.update(spec=PartitionSpec(*sharding.spec)))


def _quantize_on_host(kernel: Any, format: Format, name: str) -> PackedArray:
    kernel = np.asarray(kernel)
    abstract = abstract_packed(kernel.shape, kernel.dtype, format, name=name)
    packed = jax.tree.map(lambda part: np.empty(part.shape, part.dtype), abstract)
    *leading, inputs, outputs = kernel.shape
    size = format.group_size or inputs
    rows = min(inputs, size * max(1, _TILE_ROWS // size))
    columns = max(16, _TILE_VALUES // rows)
    for *matrix, down, across in np.ndindex(*leading, -(-inputs // rows), -(-outputs // columns)):
        top, bottom = down * rows, min(inputs, (down + 1) * rows)
        span = slice(across * columns, (across + 1) * columns)
        tile = kernel[(*matrix, slice(top, bottom), span)]
        codes, scales, offsets = _quantize_tile(tile, size, abstract, name)
        words = slice(top * format.bits // WORD_BITS, bottom * format.bits // WORD_BITS)
        groups = (*matrix, slice(top // size, bottom // size), span)
        packed.words[(*matrix, words, span)] = pack(codes.reshape(tile.shape), format.bits, 0)
        packed.scales[groups] = scales[:, 0]
        if offsets is not None:
            packed.offsets[groups] = offsets[:, 0]
    return packed


def _quantize_tile(
    tile: np.ndarray, size: int, abstract: PackedArray, name: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    with np.errstate(over="ignore", invalid="ignore"):  # both are looked for, and raised by name
        groups = np.ascontiguousarray(tile.astype(np.float32)).reshape(-1, size, tile.shape[1])
        low, high = groups.min(axis=1, keepdims=True), groups.max(axis=1, keepdims=True)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            found = "NaN" if np.isnan(low).any() else "an infinity"
            raise QuantizationError(
                f"{name} holds {found}, which no format can store. Repair the weight first."
            )
        codes, scales, offsets = rounded(groups, low, high, abstract.format, _scale_dtype(abstract.dtype))
        if not np.isfinite(scales.astype(np.float32)).all():
            raise QuantizationError(
                f"{name} spans {low.min():.3g} to {high.max():.3g}, which overflows its "
                f"{scales.dtype} scales. Leave it dense."
            )
    return codes, scales, offsets
