"""GPTQ: `qweight` `[in * bits / 32, out]`, `scales` `[groups, out]`, `qzeros` packed along `out`, and `g_idx`.

The first version of the format stores each zero point less one.
"""

from collections.abc import Callable, Mapping

import numpy as np

from shardax.errors import FormatError
from shardax.io.schemes import repack
from shardax.io.schemes.module import FLOATS, Module, Settings, setting, whole_codes
from shardax.io.views.packed_view import PackedView, swap_last
from shardax.io.views.view import View
from shardax.quant.formats import Integer

CODES = {"qweight": None}


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    bits, size = setting(settings, "bits", (2, 3, 4, 8)), setting(settings, "group_size", int)
    format = Integer(bits, None if size == -1 else size, symmetric=False)
    version = setting(
        settings,
        "checkpoint_format" if "checkpoint_format" in settings else "format",
        ("gptq", "gptq_v2"),
        "gptq",
    )
    reordered = setting(settings, "desc_act", bool, False)
    if settings.get("dynamic") or settings.get("is_marlin_format"):
        raise FormatError("shardax does not read GPTQ's `dynamic` overrides or its Marlin layout")

    def weight(module: Module) -> PackedView:
        words = module.matrix("qweight", "int32")
        *leading, rows, outputs = words.shape
        inputs = whole_codes(rows, bits, module.name)
        scales = module.take("scales", FLOATS, (*leading, format.groups(inputs), outputs))
        zeros = module.take("qzeros", "int32", (*scales.shape[:-1], -(-outputs * bits // 32)))
        parts = {
            "words": swap_last(repack.bitcast(words, np.uint32)),
            "scales": swap_last(scales),
            "offsets": swap_last(repack.unpacked(zeros, bits, outputs, plus=int(version == "gptq"))),
        }
        if reordered or module.has("g_idx"):
            groups, group_size = (
                module.take("g_idx", ("int32", "int64"), (inputs,)),
                format.group_size or inputs,
            )
            if reordered and format.group_size:
                parts = repack.in_group_order(parts, groups, bits, group_size)
            else:
                meaning = "the groups in order, as `desc_act` is off"
                module.imply(groups, lambda: np.arange(inputs) // group_size, meaning)
        return PackedView(parts, format, scales.dtype)

    return weight
