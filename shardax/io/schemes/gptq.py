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
    quantizer = str(setting(settings, "meta", dict, {}).get("quantizer"))
    gptqmodel = _GPTQMODEL.search(quantizer.lower())
    dynamic = setting(settings, "dynamic", dict, {})
    overrides = [(pattern_of(re.sub(r"^[-+]:", "", text)), text) for text in dynamic]

    def read(module: Module) -> PackedView:
        text = next((text for pattern, text in overrides if pattern.match(module.name)), None)
        if text is not None and text.startswith("-:"):
            raise FormatError(f"the config's `dynamic` leaves it dense by {text!r}, but it is stored packed")
        own = dict(settings)
        if text is not None:
            own |= setting(dynamic, text, dict, {})
        if not is_first_version:
            return weight(module, own, "as they are")
        if gptqmodel is None:
            return weight(module, own, "less one")
        version = int(gptqmodel[1]), int(gptqmodel[2])
        by_word = own.get("bits") != 3 or version < (6, 1)
        return weight(module, own, "less one by word" if by_word else "less one")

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
    """Returns the zero points `[..., groups, out]` as bytes.

    Some of the most used checkpoints say that they are of the first version and are not. The zero points of a
    symmetric weight are all in the middle of the range, so its `first_row` shows how they are really stored.
    """
    middle = 1 << (bits - 1)

    def stored_as() -> Zeros:
        if first_row is None:
            return declared
        kinds: tuple[Zeros, ...] = (declared, "as they are", "less one", "less one by word")
        for kind in kinds:
            if (_decoded(first_row(), bits, kind)[:outputs] == middle).all():
                return kind
        return declared

    def decode(words: np.ndarray, box: Box) -> np.ndarray:
        kind = stored_as()
        zeros = _decoded(words, bits, kind)
        first_output = box.offsets[-1] * WORD_BITS // bits
        if kind != declared and (zeros[..., : outputs - first_output] != middle).any():
            raise FormatError(
                f"{stored.tensors[0].key!r} starts as a symmetric weight's zero points would if stored {kind}, "
                "but others differ. If the weights are not symmetric, set `sym` to false."
            )
        return zeros

    def encode(zeros: np.ndarray, _: Box) -> np.ndarray:
        kind = stored_as()
        if kind == "less one":
            zeros = zeros - np.uint8(1)
        words = streams.pack(zeros & ((1 << bits) - 1), bits, -1)
        return (words - _word_offsets(words, bits, kind)).view(np.int32)

    step = period(bits)
    return recoded(stored, (step * bits // WORD_BITS,), (step,), np.uint8, decode, encode, (outputs,))


def _decoded(words: np.ndarray, bits: int, kind: Zeros) -> np.ndarray:
    codes = streams.unpack(words.view(np.uint32) + _word_offsets(words, bits, kind), bits, -1)
    if kind == "less one":
        codes = codes + np.uint8(1)
    return codes & ((1 << bits) - 1)


def _word_offsets(words: np.ndarray, bits: int, kind: Zeros) -> np.ndarray:
    """Returns what was taken off each word of a row."""
    offsets = _BY_WORD[bits] if kind == "less one by word" else [0]
    return np.resize(np.array(offsets, np.uint32), words.shape[-1])
