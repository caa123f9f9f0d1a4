"""GPTQ: `qweight` `[in * bits / 32, out]`, `scales` `[groups, out]`, `qzeros` packed along `out`, and `g_idx`.

The first version of the format stores each zero point less one. AutoGPTQ takes the one off each code,
and GPTQModel off whole words, where a zero point of 0 borrows from its neighbour.
"""

import re
from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np

from shardax.errors import FormatError
from shardax.geometry.box import Box
from shardax.io.schemes import repack
from shardax.io.schemes.module import FLOATS, Module, Settings, pattern_of, setting, whole_codes
from shardax.io.views.packed_view import PackedView, swap_last
from shardax.io.views.recode import recoded
from shardax.io.views.view import View
from shardax.quant import streams
from shardax.quant.formats import WORD_BITS, Integer, period

CODES = {"qweight": None}

Zeros = Literal["as they are", "less one", "less one by word"]

# What GPTQModel takes off each word. Those for 3 bits are not ones at all, and it dropped them in 6.1.
_BY_WORD = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}
_GPTQMODEL = re.compile(r"gptqmodel:(\d{1,4})\.(\d{1,4})")


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    name = "checkpoint_format" if "checkpoint_format" in settings else "format"
    is_first_version = setting(settings, name, ("gptq", "gptq_v2"), "gptq") == "gptq"
    setting(settings, "is_marlin_format", [False], False)
    writer = _GPTQMODEL.search(str(setting(settings, "meta", dict, {}).get("quantizer")).lower())
    dynamic = setting(settings, "dynamic", dict, {})
    overrides = [(pattern_of(re.sub(r"^[-+]:", "", text)), text) for text in dynamic]

    def read(module: Module) -> PackedView:
        text = next((text for pattern, text in overrides if pattern.match(module.name)), None)
        if text is not None and text.startswith("-:"):
            raise FormatError(f"the config's `dynamic` leaves it dense by {text!r}, but it is stored packed")
        own = {**settings, **({} if text is None else setting(dynamic, text, dict, {}))}
        by_word = writer and (own.get("bits") != 3 or (int(writer[1]), int(writer[2])) < (6, 1))
        zeros: Zeros = "less one by word" if by_word else "less one"
        return weight(module, own, zeros if is_first_version else "as they are")

    return read


def weight(module: Module, settings: Settings, zeros_are: Zeros) -> PackedView:
    """Returns one module in this layout, with its own `bits`, `group_size`, `sym` and `desc_act`."""
    bits = setting(settings, "bits", tuple(_BY_WORD))
    size = setting(settings, "group_size", int)
    format = Integer(bits, None if size == -1 else size, symmetric=False)
    words = module.matrix("qweight", "int32")
    *leading, rows, outputs = words.shape
    inputs = whole_codes(rows, bits, module.name)
    scales = module.take("scales", FLOATS, (*leading, format.groups(inputs), outputs))
    zeros = module.take("qzeros", "int32", (*scales.shape[:-1], -(-outputs * bits // WORD_BITS)))
    first_row = module.first_row(zeros) if setting(settings, "sym", bool, False) else None
    parts = {
        "words": swap_last(repack.bitcast(words, np.uint32)),
        "scales": swap_last(scales),
        "offsets": swap_last(_zero_points(zeros, bits, outputs, zeros_are, first_row)),
    }
    reordered = setting(settings, "desc_act", bool, False)
    if reordered or module.has("g_idx"):
        groups = module.take("g_idx", ("int32", "int64"), (inputs,))
        group_size = format.group_size or inputs
        if reordered and format.group_size:
            parts = repack.in_group_order(parts, groups, bits, group_size)
        else:
            meaning = "the groups in order, as `desc_act` is off"
            module.imply(groups, lambda: np.arange(inputs) // group_size, meaning)
    return PackedView(parts, format, scales.dtype)


def _zero_points(
    stored: View, bits: int, outputs: int, declared: Zeros, first_row: Callable[[], np.ndarray] | None
) -> View:
    """A symmetric weight's are all in the middle, so its `first_row` shows how they are stored.

    Some of the most used checkpoints say that they are of the first version and are not.
    """
    middle = 1 << (bits - 1)

    def stored_as() -> Zeros:
        kinds: tuple[Zeros, ...] = (
            (declared, "as they are", "less one", "less one by word") if first_row else ()
        )
        fitting = (
            k for k in kinds if first_row and (_decoded(first_row(), bits, k)[:outputs] == middle).all()
        )
        return next(fitting, declared)

    def decode(words: np.ndarray, box: Box) -> np.ndarray:
        zeros = _decoded(words, bits, kind := stored_as())
        if kind != declared and (zeros[..., : outputs - box.offsets[-1] * WORD_BITS // bits] != middle).any():
            raise FormatError(
                f"{stored.tensors[0].key!r} starts as a symmetric weight's zero points would if stored {kind}, "
                "but others differ. If the weights are not symmetric, set `sym` to false."
            )
        return zeros

    def encode(zeros: np.ndarray, _: Box) -> np.ndarray:
        kind = stored_as()
        words = streams.pack((zeros - np.uint8(kind == "less one")) & (2 * middle - 1), bits, -1)
        return (words - _word_offsets(words, bits, kind)).view(np.int32)

    step = period(bits)
    return recoded(stored, (step * bits // WORD_BITS,), (step,), np.uint8, decode, encode, (outputs,))


def _decoded(words: np.ndarray, bits: int, kind: Zeros) -> np.ndarray:
    codes = streams.unpack(words.view(np.uint32) + _word_offsets(words, bits, kind), bits, -1)
    return (codes + np.uint8(kind == "less one")) & ((1 << bits) - 1)


def _word_offsets(words: np.ndarray, bits: int, kind: Zeros) -> np.ndarray:
    return np.resize(
        np.array(_BY_WORD[bits] if kind == "less one by word" else [0], np.uint32), words.shape[-1]
    )
