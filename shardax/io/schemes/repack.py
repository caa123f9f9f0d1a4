"""The lossless changes of packing that the schemes share. Views here are `[..., out, in]`."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from shardax.errors import ExportError, FormatError
from shardax.geometry.box import Box
from shardax.io.schemes.module import Module
from shardax.io.views import steps
from shardax.io.views.packed_view import PackedView, broadcast
from shardax.io.views.recode import recoded
from shardax.io.views.view import Mapped, View
from shardax.quant import streams
from shardax.quant.formats import NVFP4, WORD_BITS, period


def bitcast(view: View, dtype: DTypeLike) -> View:
    """Returns the same bits as another dtype of the same width."""
    return view if view.dtype == dtype else Mapped(view, steps.bitcast(view.dtype, np.dtype(dtype)))


def offset_binary(view: View) -> View:
    """Returns signed bytes as unsigned ones that are larger by 128."""
    flip = steps.Step(
        "add(128)",
        np.dtype(np.uint8),
        lambda x: x.view(np.uint8) ^ 128,
        lambda x: (x ^ 128).view(np.int8),
        lossy=False,
    )
    return Mapped(view, flip)


def bytes_as_words(view: View) -> View:
    """Returns each four bytes along the last axis as one word."""
    per_word = 4 // view.dtype.itemsize
    if view.shape[-1] % per_word:
        raise FormatError(
            f"rows of {view.shape[-1] * view.dtype.itemsize} bytes do not fill whole 32-bit words, which shardax needs"
        )
    return recoded(
        view,
        (per_word,),
        (1,),
        np.uint32,
        lambda raw, _: np.ascontiguousarray(raw).view(np.uint32),
        lambda words, _: np.ascontiguousarray(words).view(view.dtype),
    )


def unpacked(view: View, bits: int, count: int) -> View:
    """Returns the first `count` codes of the bit streams along the last axis as bytes."""
    step = period(bits)

    def decode(words: np.ndarray, _: Box) -> np.ndarray:
        return streams.unpack(words, bits, -1)

    def encode(codes: np.ndarray, _: Box) -> np.ndarray:
        return streams.pack(codes, bits, -1).view(view.dtype)

    return recoded(view, (step * bits // WORD_BITS,), (step,), np.uint8, decode, encode, (count,))


def per_output(view: View, block: int, outputs: int) -> View:
    """Repeats scales `[..., blocks, groups]` for each of a block's outputs. The last block may be short."""

    def encode(scales: np.ndarray, _: Box) -> np.ndarray:
        first = scales[..., ::block, :]
        repeated = np.repeat(first, block, -2)[..., : scales.shape[-2], :]
        if repeated.tobytes() != scales.tobytes():
            raise ExportError(
                f"{view.tensors[0].key!r} holds one scale for {block} outputs, but theirs differ."
            )
        return first

    sizes = (outputs, view.shape[-1])
    return recoded(view, (1, 1), (block, 1), view.dtype, lambda x, _: np.repeat(x, block, -2), encode, sizes)


def per_tensor(view: View, leading: tuple[int, ...], outputs: int) -> View:
    """Returns one scale for each matrix, repeated for each output."""
    return per_output(view.reshape(*leading, 1, 1), outputs, outputs)


def quotient(numerator: float, view: View, stored: Callable[[], np.ndarray]) -> View:
    """Returns `numerator / view`, which turns a global factor into a divisor.

    The division rounds, so an export writes the factors that `stored` returns.
    """

    def decode(factors: np.ndarray, _: Box) -> np.ndarray:
        with np.errstate(divide="ignore", over="ignore"):
            return np.float32(numerator) / factors

    def encode(divisors: np.ndarray, box: Box) -> np.ndarray:
        factors = stored().reshape(-1)[box.slices]
        if not np.array_equal(decode(factors, box), divisors):
            raise ExportError(
                f"The weight's global scale is not that of {view.tensors[0].key!r}. Use its own plan."
            )
        return factors

    return recoded(view.reshape(-1), (1,), (1,), np.float32, decode, encode)


def nvfp4(module: Module, codes: View, divisor: View) -> PackedView:
    """Returns an NVFP4 weight from bytes of two codes, the module's `weight_scale`, and a divisor for each matrix."""
    *leading, outputs, nbytes = codes.shape
    scales = module.take("weight_scale", "float8_e4m3fn", (*leading, outputs, -(-nbytes // 8)))
    parts = {
        "words": bytes_as_words(codes),
        "scales": bitcast(scales, np.uint8),
        "divisor": per_tensor(divisor, tuple(leading), outputs),
    }
    return PackedView(parts, NVFP4(), "bfloat16")


def in_group_order(parts: dict[str, View], groups: View, bits: int, group_size: int) -> dict[str, View]:
    """Returns the parts with their inputs sorted by `groups`, each input's group, and an `order` that records it."""
    words = parts["words"]
    tensor = groups.tensors[0]
    if words.ndim != 2:
        raise FormatError(
            f"{tensor.key!r} gives an activation order, which shardax reads only for a single matrix"
        )
    sorted_groups = np.arange(groups.size) // group_size

    def order_of(values: np.ndarray) -> np.ndarray:
        order = np.argsort(values, kind="stable").astype(np.int32)
        if not np.array_equal(values[order], sorted_groups):
            raise FormatError(f"{tensor.key!r} should put {group_size} inputs in each group, but does not.")
        return order

    stored_order = functools.cache(lambda: order_of(tensor.peek()))

    def groups_of(order: np.ndarray, _: Box) -> np.ndarray:
        if not np.array_equal(order, stored_order()):
            raise ExportError(
                f"The weight's activation order is not that of {tensor.key!r}. Use its own plan."
            )
        return sorted_groups[np.argsort(order)].astype(groups.dtype)

    def permuting(order: Callable[[], np.ndarray]) -> Callable[[np.ndarray, Box], np.ndarray]:
        def permute(rows: np.ndarray, _: Box) -> np.ndarray:
            codes = streams.unpack(rows, bits, -1)
            return streams.pack(codes[..., order()], bits, -1)

        return permute

    row = (words.shape[-1],)
    inputs = (groups.size,)
    order = recoded(groups, inputs, inputs, np.int32, lambda values, _: order_of(values), groups_of)
    inverse = functools.cache(lambda: np.argsort(stored_order()))
    return parts | {
        "words": recoded(words, row, row, np.uint32, permuting(stored_order), permuting(inverse)),
        "order": broadcast(order[None], 0, words.shape[0]),
    }
