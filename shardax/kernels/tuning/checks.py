"""The hard cases of every kernel, which `shardax doctor` and the tuner run."""

from collections.abc import Iterator

import jax.numpy as jnp

from shardax.kernels.attention.flash_case import CudnnCase
from shardax.kernels.attention.token_kernel import TokenCase
from shardax.kernels.experts.dense_experts import ExpertsCase
from shardax.kernels.problems import Tiles
from shardax.kernels.product_case import ProductCase
from shardax.kernels.trust.cases import Case, Checked, check_case, in_this_process
from shardax.kernels.trust.records import CheckResult
from shardax.quant.formats import FP8, MXFP4, MXFP8, NF4, NVFP4, Affine, Int8, Integer

# Each format with the dtypes of x and of its scales, as checkpoints have them.
_FORMATS = (
    (Affine(), jnp.bfloat16, jnp.bfloat16),
    (Affine(4, 32), jnp.bfloat16, jnp.float16),
    (Integer(4, 128, symmetric=False), jnp.float16, jnp.float16),
    (Integer(4, 16), jnp.bfloat16, jnp.float32),
    (Affine(8, 96), jnp.float16, jnp.bfloat16),
    (Int8(), jnp.bfloat16, jnp.bfloat16),
    (MXFP4(), jnp.bfloat16, jnp.bfloat16),
    (NVFP4(), jnp.bfloat16, jnp.bfloat16),
    (FP8(128), jnp.bfloat16, jnp.float32),
    (MXFP8(), jnp.float16, jnp.float16),
    (NF4(), jnp.bfloat16, jnp.float32),
)
# The tiles and shapes that the formats take in turn. They have ragged edges on all three axes, every
# alignment of a row, split inputs, and pipelines that wrap around.
_TILINGS = {
    "decode": (
        (Tiles(16, 256, 32, 2, 4), (11, 576, 40)),
        (Tiles(8, 128, 64, 3, 2), (1, 512, 63)),
        (Tiles(16, 128, 128, 2, 2), (16, 384, 18)),
    ),
    "prefill": ((Tiles(32, 64, 64, 2, 2), (35, 192, 36)), (Tiles(64, 64, 128, 3), (50, 224, 101))),
    "hopper": ((Tiles(16, 64, 128, 2), (17, 224, 48)), (Tiles(48, 128, 128, 2), (40, 384, 128))),
}


def _each_format_on_each_kernel() -> Iterator[ProductCase]:
    for turn, (format, dtype, scale_dtype) in enumerate(_FORMATS):
        for kernel, tilings in _TILINGS.items():
            tiles, shape = tilings[turn % len(tilings)]
            inputs = jnp.bfloat16 if kernel == "hopper" else dtype
            yield ProductCase.of(kernel, tiles, format, shape, inputs, scale_dtype)


PRODUCT_CASES = (
    *_each_format_on_each_kernel(),
    ProductCase.of("decode", Tiles(8, 128, 32, 2, 4), Affine(4, 16), (3, 200, 8), jnp.float32, jnp.float32),
    ProductCase.of("decode", Tiles(8, 64, 128, 2), NF4(), (2, 192, 72), jnp.float32, jnp.float32),
    ProductCase.of("hopper", Tiles(128, 64, 256, 2, 2), Affine(8, 64), (100, 192, 144)),
    ProductCase.of("decode", Tiles(8, 128, 32, 2, 4), MXFP4(), (13, 160, 8), group_sizes=(9, 0, 1, 2)),
    ProductCase.of("prefill", Tiles(32, 64, 128, 2), NVFP4(), (40, 128, 24), group_sizes=(0, 35, 0, 3)),
    ProductCase.of("hopper", Tiles(16, 64, 128, 2), FP8(), (21, 100, 16), group_sizes=(18, 0, 1)),
    ProductCase.of("fused", None, Affine(), (3, 256, 72)),
    ProductCase.of("blocked", None, MXFP4(), (130, 256, 72)),
)
# Rings that are nearly empty, that take several turns and that have wrapped; groups of heads that fill
# part of a tile and more than one; and every width of load.
TOKEN_CASES = (
    TokenCase(8, 2, 128, 128, 256, ((160, 150), (32, 1), (20, 47))),
    TokenCase(3, 3, 80, 80, 160, ((48, 33),), "float16"),
    TokenCase(18, 1, 96, 96, 192, ((300, 290),)),
    TokenCase(10, 1, 256, 256, 512, ((16, 16), (40, 17))),
)
ALL_CASES: tuple[Case, ...] = (
    *PRODUCT_CASES,
    *TOKEN_CASES,
    ExpertsCase("bfloat16", 640, 256),
    ExpertsCase("float16", 320, 192),
    CudnnCase("bfloat16", 4, 128, 128, packed=True, windowed=True, continued=True),
    CudnnCase("float16", 1, 64, 64, packed=False, windowed=True, continued=False),
)


def check(*, interpret: bool = False) -> Iterator[Checked]:
    """Runs every kernel on the default device, in this process, and yields how each compares with XLA.

    A case is ok if it is within rounding of XLA's float32 result and gives the same bits each time.

    Args:
        interpret: Run the GPU kernels in the emulator, which detects races, and not on a GPU.

    Example:
        >>> failures = [result for result in sx.kernels.check() if result.status == "failed"]
    """
    for case in ALL_CASES:
        yield check_case(case, in_this_process, interpret=interpret)


def case_of(record: CheckResult) -> Case:
    """Returns the case that `record` is about."""

    def hashable(value: object) -> object:
        return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value

    kinds = {type(case).__name__: type(case) for case in ALL_CASES}
    return kinds[record.kind](**{name: hashable(value) for name, value in record.fields.items()})
