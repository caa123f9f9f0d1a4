"""bitsandbytes NF4: `weight` is the flattened matrix, high nibble first, with an `absmax` for each block.

The matrix's shape is in a JSON tensor, which is read with the headers. From a server that would be a
request for each weight, so there one stands for all that differ only in their indices, and loading
checks the others. Under double quantization `absmax` is bytes through a second table, with a scale
for each run of blocks.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Mapping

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
_STORAGE = ("uint8", *FLOATS)  # FSDP shards only floats, so runs under it store the same bytes as those
_SIZED = ("weight", "weight.absmax")
_OFFSET = "nested_offset"  # the one setting that differs from weight to weight


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    setting(settings, "load_in_8bit", [False], False)
    setting(settings, "bnb_4bit_quant_type", ["nf4"])
    states: dict[Hashable, Settings] = {}  # one for each kind of weight on a server

    def weight(module: Module) -> PackedView:
        stored = module.carry(_STATE)
        own_state = functools.cache(lambda: parse_json(stored().tobytes(), f"'{module.name}.{_STATE}'"))
        source = module.constants[-1].tensor.source
        if source is None or not source.remote:
            return _weight(module, own_state(), own_state)
        kind = _kind_of(module.name, views)
        if kind not in states:
            states[kind] = own_state()
        state = states[kind]

        def checked() -> np.ndarray:
            if {**own_state(), _OFFSET: None} != {**state, _OFFSET: None}:
                raise FormatError(
                    f"'{module.name}.{_STATE}' is {own_state()}, unlike that of the weights with its name and size, "
                    f"{state}. Download the checkpoint, and open the folder."
                )
            return stored()

        module.constants[-1] = dataclasses.replace(module.constants[-1], values=checked)
        return _weight(module, state, own_state)

    return weight


def _kind_of(name: str, views: Mapping[str, View]) -> Hashable:
    """Returns what weights have in common that differ only in their indices and values."""
    tensors = [views.get(f"{name}.{suffix}") for suffix in _SIZED]
    headers = [(view.shape, view.dtype) for view in tensors if view is not None]
    return re.sub(r"\b\d+\b", "", name), *headers


def _weight(module: Module, state: Settings, own_state: Callable[[], Settings]) -> PackedView:
    outputs, inputs = block_of(state, "shape")
    format = NF4(setting(state, "blocksize", int))
    if inputs % format.group_size:
        raise FormatError(
            f"its blocks of {format.group_size} run across rows of {inputs}, which shardax cannot keep"
        )
    table = module.take("weight.quant_map", "float32", (16,))
    module.imply(table, lambda: np.array(NF4_TABLE), "the NF4 table")
    codes = _codes(module, outputs, inputs)
    nested = "nested_blocksize" in state
    blocks = outputs * inputs // format.group_size
    scales = module.take("weight.absmax", "uint8" if nested else "float32", (blocks,))
    if nested:
        run = setting(state, "nested_blocksize", int)
        scales = _expanded(
            scales, module, run, lambda: np.float32(float(setting(own_state(), _OFFSET, float)))
        )
    parts = {"words": repack.bytes_as_words(codes), "scales": scales.reshape(outputs, -1)}
    return PackedView(parts, format, setting(state, "dtype", FLOATS))


def _codes(module: Module, outputs: int, inputs: int) -> View:
    """Returns each output's codes with the low nibble first, in unsigned integers as wide as the stored dtype."""
    stored = module.take("weight", _STORAGE).dtype
    per_item = 2 * stored.itemsize
    if inputs % per_item:
        raise FormatError(f"its rows of {inputs} codes do not fill whole values of {stored}")
    codes = module.take("weight", _STORAGE, (outputs * inputs // per_item, 1)).reshape(outputs, -1)
    unsigned = np.dtype(f"u{stored.itemsize}")
    low_nibbles = np.frombuffer(b"\x0f" * stored.itemsize, unsigned)[0]

    def swap_nibbles(values: np.ndarray) -> np.ndarray:
        return ((values & low_nibbles) << 4) | ((values >> 4) & low_nibbles)

    step = Step("swap nibbles", unsigned, swap_nibbles, swap_nibbles, lossy=False)
    return Mapped(repack.bitcast(codes, unsigned), step)


def _expanded(codes: View, module: Module, run: int, offset: Callable[[], np.float32]) -> View:
    """Returns the float32 scales behind doubly quantized ones."""
    module.take("weight.nested_quant_map", "float32", (256,))
    module.take("weight.nested_absmax", "float32", (-(-codes.size // run),))
    table = module.carry("weight.nested_quant_map")
    run_scales = module.carry("weight.nested_absmax")

    def factors(box: Box) -> np.ndarray:
        return run_scales()[np.arange(box.offsets[0], box.ends[0]) // run]

    def decode(stored: np.ndarray, box: Box) -> np.ndarray:
        return table()[stored] * factors(box) + offset()

    def encode(scales: np.ndarray, box: Box) -> np.ndarray:
        with np.errstate(all="ignore"):
            wanted = np.nan_to_num((scales.astype(np.float64) - offset()) / factors(box))
        midpoints = (table()[1:] + table()[:-1]) / 2
        stored = np.searchsorted(midpoints, wanted).astype(np.uint8)
        if not np.array_equal(decode(stored, box), scales):
            raise ExportError(f"The scales of {module.name} are not those that its nested tables can give.")
        return stored

    return recoded(codes, (1,), (1,), np.float32, decode, encode)
