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
from shardax.kernels.tuning.samples import (
    exact_product,
    exact_values,
    random_packed,
    relative_error,
    tolerance,
)
from shardax.quant.formats import MXFP4, Affine, Format, Int8, Integer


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

    def product(self, choice: Choice) -> Any:
        """The jitted function of the operands."""
        return jax.jit(
            functools.partial(grouped_matmul if self.group_sizes else matmul, implementation=choice)
        )


_ZEROS = Integer(4, 128, symmetric=False)
_ROUTING = (9, 0, 1, 6)

# Between them they take every way of decoding, ragged edges on all three axes, split inputs, and
# pipelines that wrap around.
CASES = (
    Case("decode", Tiles(1, 64, 512, splits=2), Affine(), (1, 320, 544)),
    Case("hopper", Tiles(16, 128, 128, stages=2), Affine(), (17, 576, 160)),
    Case("fused", None, Affine(), (3, 256, 72)),
    Case("blocked", None, MXFP4(), (130, 256, 72)),
    Case("decode", Tiles(4, 64, 128), _ZEROS, (3, 256, 72), jnp.float16, jnp.float16),
    Case("decode", Tiles(2, 32, 256), Int8(), (3, 96, 8), jnp.float32, jnp.float32),
    Case("decode", Tiles(1, 64, 128), MXFP4(), (2, 96, 72)),
    Case("decode", Tiles(1, 64, 128, splits=2), Affine(8, 32), (4, 128, 8), group_sizes=(2, 0, 1, 0)),
    Case("hopper", Tiles(8, 128, 64, stages=2, splits=2), _ZEROS, (3, 640, 72), jnp.float16, jnp.float16),
    Case("hopper", Tiles(8, 128, 64, stages=2), Integer(4, 32), (1, 96, 8), jnp.bfloat16, jnp.float16),
    Case("hopper", Tiles(128, 128, 256, stages=2), Affine(8, 64), (130, 384, 256)),
    Case("hopper", Tiles(32, 128, 64, stages=3), Int8(), (17, 200, 8), jnp.float16, jnp.float32),
    Case("hopper", Tiles(8, 128, 64, stages=2), MXFP4(), (3, 160, 72), jnp.float16),
    Case("hopper", Tiles(8, 128, 64, stages=2), MXFP4(), (17, 256, 64), group_sizes=_ROUTING),
)


def check(*, interpret: bool = False) -> Iterator[Checked]:
    """Runs every kernel on the default device, and yields how each compares with float64.

    A case is ok if it is within rounding of the exact product and gives the same bits each time.

    Args:
        interpret: Run the GPU kernels in the Pallas interpreter, with race detection, not on a GPU.

    Example:
        >>> failures = [result for result in sx.kernels.check() if result.status == "failed"]
    """
    for case in CASES:
        yield check_case(case, interpret=interpret)


def check_case(case: Case, *, interpret: bool = False) -> Checked:
    """Runs one case."""
    x, w, *sizes = operands = case.operands()
    try:
        choice = explain(x, w, implementation=case.choice(interpret=interpret))
    except BackendError as error:
        return Checked(str(case), "skipped", str(error))
    runs = 20 if device_of().platform == "gpu" and not interpret else 2  # a race may show only now and then
    try:
        product = case.product(choice)
        first, *others = (np.asarray(product(*operands)) for _ in range(runs))
    except Exception as error:  # whatever the compiler or the driver raises is the finding
        return Checked(str(case), "failed", f"{type(error).__name__}: {error}")
    if any(other.tobytes() != first.tobytes() for other in others):
        return Checked(str(case), "failed", f"{runs} runs did not all give the same bits")
    found, allowed = relative_error(first, exact_product(x, exact_values(w), *sizes)), tolerance(case.dtype)
    return Checked(
        str(case), "ok" if found <= allowed else "failed", f"error {found:.1e}, allowed {allowed:.1e}"
    )
