"""MXFP4 as gpt-oss is published: `<name>_blocks` is uint8 `[experts, out, in / 32, 16]`, beside `<name>_scales`.

They stand for the bare parameter `<name>`, which is `[experts, in, out]` when it is dense.
"""

from collections.abc import Callable, Mapping

from shardax.errors import FormatError
from shardax.io.schemes import repack
from shardax.io.schemes.module import Module, Settings
from shardax.io.views.packed_view import PackedView, swap_last
from shardax.io.views.view import View
from shardax.quant.formats import MXFP4

CODES = {"blocks": ("uint8",)}
BARE = True

_BLOCK_BYTES = 16


def reader(settings: Settings, views: Mapping[str, View]) -> Callable[[Module], PackedView]:
    return _weight


def _weight(module: Module) -> PackedView:
    blocks = module.matrix("blocks", "uint8")
    if blocks.ndim < 3 or blocks.shape[-1] != _BLOCK_BYTES:
        raise FormatError(
            f"its blocks should be [..., out, in / 32, {_BLOCK_BYTES}], but are {list(blocks.shape)}"
        )
    words = repack.bytes_as_words(blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * _BLOCK_BYTES))
    parts = {"words": words, "scales": module.take("scales", "uint8", blocks.shape[:-1])}
    return swap_last(PackedView(parts, MXFP4(), "bfloat16"))
