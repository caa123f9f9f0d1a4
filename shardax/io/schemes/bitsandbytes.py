"""bitsandbytes NF4: `weight` is the flattened matrix, high nibble first, with an `absmax` for each block.

The matrix's shape is in a JSON tensor, which is read with the headers. Under double quantization
`absmax` is bytes through a second table, with a scale for each run of blocks.
"""

from collections.abc import Callable, Mapping

import numpy as np

from shardax.errors import ExportError, FormatError
from shardax.geometry.box import Box
from shardax.io.files.json_text import parse_json
from shardax.io.schemes import repack
from shardax.io.schemes.module import FLOATS, Module, Settings, block_of, setting
from shardax.io.views.packed_view import PackedView
from shardax.io.views.recode import recoded
from shardax.io.views.steps import Step
from shardax.io.views.view import Mapped, View
from shardax.quant.formats import NF4, NF4_TABLE

CODES = {"weight": ("uint8", "int8"), "weight.absmax": None}

_STATE = "weight.quant_state.bitsandbytes__nf4"


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    setting(settings, "load_in_8bit", [False], False)
    setting(settings, "bnb_4bit_quant_type", ["nf4"])
    setting(settings, "bnb_4bit_quant_storage", ["uint8"], "uint8")
    return _weight


def _weight(module: Module) -> PackedView:
    state = parse_json(module.carry(_STATE)().tobytes(), f"'{module.name}.{_STATE}'")
    outputs, inputs = block_of(state, "shape")
    format = NF4(setting(state, "blocksize", int))
    if inputs % format.group_size:
        raise FormatError(
            f"its blocks of {format.group_size} run across rows of {inputs}, which shardax cannot keep"
        )
    table = module.take("weight.quant_map", "float32", (16,))
    module.imply(table, lambda: np.array(NF4_TABLE), "the NF4 table")
    codes = module.take("weight", "uint8", (outputs * inputs // 2, 1)).reshape(outputs, inputs // 2)
    swapped = Mapped(codes, Step("swap nibbles", codes.dtype, _swap_nibbles, _swap_nibbles, False))
    nested = "nested_blocksize" in state
    scales = module.take(
        "weight.absmax", "uint8" if nested else "float32", (outputs * inputs // format.group_size,)
    )
    if nested:
        scales = _expanded(
            scales, module, setting(state, "nested_blocksize", int), setting(state, "nested_offset", float)
        )
    parts = {"words": repack.bytes_as_words(swapped), "scales": scales.reshape(outputs, -1)}
    return PackedView(parts, format, setting(state, "dtype", FLOATS))


def _swap_nibbles(codes: np.ndarray) -> np.ndarray:
    return codes << 4 | codes >> 4


def _expanded(codes: View, module: Module, run: int, offset: float) -> View:
    """The float32 scales behind doubly quantized ones."""
    module.take("weight.nested_quant_map", "float32", (256,))
    module.take("weight.nested_absmax", "float32", (-(-codes.size // run),))
    table, run_scales = module.carry("weight.nested_quant_map"), module.carry("weight.nested_absmax")

    def factors(box: Box) -> np.ndarray:
        return run_scales()[np.arange(box.offsets[0], box.ends[0]) // run]

    def decode(stored: np.ndarray, box: Box) -> np.ndarray:
        return table()[stored] * factors(box) + np.float32(offset)

    def encode(scales: np.ndarray, box: Box) -> np.ndarray:
        with np.errstate(all="ignore"):
            wanted = np.nan_to_num((scales.astype(np.float64) - np.float32(offset)) / factors(box))
        stored = np.searchsorted((table()[1:] + table()[:-1]) / 2, wanted).astype(np.uint8)
        if not np.array_equal(decode(stored, box), scales):
            raise ExportError(f"The scales of {module.name} are not those that its nested tables can give.")
        return stored

    return recoded(codes, (1,), (1,), np.float32, decode, encode)
