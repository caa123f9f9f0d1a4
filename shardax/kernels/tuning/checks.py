"""Checking the back ends of this machine against float64."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardax.errors import BackendError
from shardax.kernels.grouped import grouped_matmul
from shardax.kernels.matmul import explain, matmul
from shardax.kernels.problems import Choice, Tiles, device_of
from shardax.kernels.tuning.attention_cases import ATTENTION_CASES, AttentionCase
from shardax.kernels.tuning.samples import (
    exact_product,
    exact_values,
    random_packed,
    relative_error,
    tolerance,
)
from shardax.quant.formats import FP8, MXFP4, MXFP8, NF4, NVFP4, Affine, Format, Int8, Integer


@dataclasses.dataclass(frozen=True)
class Checked:
    """One case of `check`.

    Attributes:
        case: The kernel and its operands, in words.
        status: "ok", "failed", or "skipped" for a kernel that this machine cannot run.
        detail: The error that was measured, or what went wrong.
    """

    case: str
    status: str
    detail: str

    def __str__(self) -> str:
        return f"{self.status:7} {self.case}: {self.detail}"


@dataclasses.dataclass(frozen=True)
class Case:
    """A product that exercises one kernel. With `group_sizes` it is a grouped one."""

    kernel: str
    tiles: Tiles | None
    format: Format
    shape: tuple[int, int, int]
    dtype: Any = jnp.bfloat16
    scale_dtype: Any = jnp.bfloat16
    group_sizes: tuple[int, ...] = ()

    def __str__(self) -> str:
        experts = f", {len(self.group_sizes)} experts" if self.group_sizes else ""
        return (
            f"{self.kernel}, {self.format}, {np.dtype(self.dtype)} {'×'.join(map(str, self.shape))}{experts}"
        )

    def operands(self) -> tuple[Any, ...]:
        """`x`, `w`, and the group sizes if there are any."""
        (rows, inputs, outputs), sizes = self.shape, np.array(self.group_sizes, np.int32)
        x = np.random.default_rng(rows).standard_normal((rows, inputs)).astype(self.dtype)
        w = random_packed(
            (len(sizes), inputs, outputs) if len(sizes) else (inputs, outputs), self.format, self.scale_dtype
        )
        return (x, w, sizes) if len(sizes) else (x, w)

    def choice(self, *, interpret: bool = False) -> Choice:
        """The kernel, as an `implementation`."""
        return Choice(
            "xla" if self.tiles is None else "interpret" if interpret else "pallas", self.kernel, self.tiles
        )

    def function(self, operands: tuple[Any, ...], *, interpret: bool) -> Any:
        """The jitted product. Raises `BackendError` if it cannot run here."""
        choice = explain(*operands[:2], implementation=self.choice(interpret=interpret))
        return jax.jit(
            functools.partial(grouped_matmul if self.group_sizes else matmul, implementation=choice)
        )

    def exact(self, x: Any, w: Any, *sizes: Any) -> list[np.ndarray]:
        """The product in float64."""
        return [exact_product(x, exact_values(w), *sizes)]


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
# The formats take turns at these. They have ragged edges on all three axes, every alignment of a row,
# split inputs, and pipelines that wrap around.
_TILINGS = {
    "decode": (
        (Tiles(16, 256, 32, 2, 4), (11, 576, 40)),
        (Tiles(8, 128, 64, 3, 2), (1, 512, 63)),
        (Tiles(16, 128, 128, 2, 2), (16, 384, 18)),
    ),
    "prefill": ((Tiles(32, 64, 64, 2, 2), (35, 192, 36)), (Tiles(64, 64, 128, 3), (50, 224, 101))),
    "hopper": ((Tiles(16, 64, 128, 2), (17, 224, 48)), (Tiles(48, 128, 128, 2), (40, 384, 128))),
}

CASES = (
    *(
        Case(kernel, tiles, format, shape, dtype, scale_dtype)
        for turn, (format, dtype, scale_dtype) in enumerate(_FORMATS)
        for kernel, tilings in _TILINGS.items()
        for tiles, shape in [tilings[turn % len(tilings)]]
    ),
    Case("decode", Tiles(8, 128, 32, 2, 4), Affine(4, 16), (3, 200, 8), jnp.float32, jnp.float32),
    Case("decode", Tiles(8, 64, 128, 2), NF4(), (2, 192, 72), jnp.float32, jnp.float32),
    Case("hopper", Tiles(128, 64, 256, 2, 2), Affine(8, 64), (100, 192, 144)),
    Case("decode", Tiles(8, 128, 32, 2, 4), MXFP4(), (13, 160, 8), group_sizes=(9, 0, 1, 2)),
    Case("prefill", Tiles(32, 64, 128, 2), NVFP4(), (40, 128, 24), group_sizes=(0, 35, 0, 3)),
    Case("hopper", Tiles(16, 64, 128, 2), FP8(), (21, 100, 16), group_sizes=(18, 0, 1)),
    Case("fused", None, Affine(), (3, 256, 72)),
    Case("blocked", None, MXFP4(), (130, 256, 72)),
)
ALL_CASES: tuple[Case | AttentionCase, ...] = (*CASES, *ATTENTION_CASES)


def check(*, interpret: bool = False) -> Iterator[Checked]:
    """Runs every kernel on the default device, and yields how each compares with float64.

    A case is ok if it is within rounding of the exact result and gives the same bits each time.

    Args:
        interpret: Run the GPU kernels in the emulator, which detects races, and not on a GPU.

    Example:
        >>> failures = [result for result in sx.kernels.check() if result.status == "failed"]
    """
    for case in ALL_CASES:
        yield check_case(case, interpret=interpret)


def check_case(case: Case | AttentionCase, *, interpret: bool = False) -> Checked:
    """Runs one case."""
    operands = case.operands()
    try:
        function = case.function(operands, interpret=interpret)
    except BackendError as error:
        return Checked(str(case), "skipped", str(error))
    runs = 1 if interpret else 20 if device_of().platform == "gpu" else 2  # a race may show only now and then
    try:
        first, *others = (list(map(np.asarray, jax.tree.leaves(function(*operands)))) for _ in range(runs))
    except Exception as error:  # whatever the compiler or the driver raises is the finding
        return Checked(str(case), "failed", f"{type(error).__name__}: {error}")
    if any(a.tobytes() != b.tobytes() for other in others for a, b in zip(first, other, strict=True)):
        return Checked(str(case), "failed", f"{runs} runs did not all give the same bits")
    found, allowed = max(map(relative_error, first, case.exact(*operands))), tolerance(case.dtype)
    return Checked(
        str(case), "ok" if found <= allowed else "failed", f"error {found:.1e}, allowed {allowed:.1e}"
    )
