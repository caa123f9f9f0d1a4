"""A case for a kernel, and comparing its results with XLA's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol, TypeVar

import jax
import numpy as np

from shardax.aliases import Tree
from shardax.errors import BackendError
from shardax.kernels.problems import Device, device_of
from shardax.kernels.trust.samples import relative_error, tolerance

_RUNS_ON_A_GPU = 20  # a race may show only now and then

Result = TypeVar("Result")


class Caller(Protocol):
    """Calls a function in some process, and raises `BackendError` for whatever goes wrong there."""

    def __call__(self, function: Callable[..., Result], *arguments: object) -> Result: ...


class Case:
    """A small problem for one kernel. Each subclass is a frozen dataclass whose fields JSON can store.

    Attributes:
        dtype: The name of the dtype of its inputs.
        is_ours: False for a vendor's kernel, whose bits may vary between runs and which is trusted not to crash.
    """

    dtype: str
    is_ours: ClassVar[bool] = True

    @property
    def subject(self) -> str:
        """The kernel that is ruled out if the case fails, in words."""
        raise NotImplementedError

    def obstacle(self, device: Device, *, interpret: bool) -> str | None:
        """Returns why the kernel cannot run on `device` or in its emulator, or None if it can."""
        raise NotImplementedError

    def operands(self) -> tuple[Tree, ...]:
        """Returns the same NumPy arrays every time."""
        raise NotImplementedError

    def by_kernel(self, *operands: Tree, interpret: bool) -> Sequence[jax.Array]:
        """Returns the kernel's results."""
        raise NotImplementedError

    def by_xla(self, *operands: Tree) -> Sequence[jax.Array]:
        """Returns what plain XLA gives in float32."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Checked:
    """The result of checking one kernel on one case.

    Attributes:
        case: The kernel and its operands, in words.
        status: "ok", "failed", "skipped" for a kernel that this machine cannot run, or "unchecked" if
            something other than the kernel kept the check from running.
        detail: The error that was measured, or what went wrong.
    """

    case: str
    status: str
    detail: str

    def __str__(self) -> str:
        return f"{self.status:7} {self.case}: {self.detail}"


def check_case(case: Case, call: Caller, *, interpret: bool = False) -> Checked:
    """Runs `case` on the default device of the process in which `call` calls a function."""
    try:
        obstacle, expected = call(_expectation, case, interpret)
    except BackendError as error:  # no kernel has run yet
        return Checked(str(case), "unchecked", _first_line(error))
    if obstacle:
        return Checked(str(case), "skipped", obstacle)
    try:
        return call(compare, case, expected, interpret)
    except BackendError as error:
        lacks_memory = any(words in str(error) for words in ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY"))
        return Checked(str(case), "unchecked" if lacks_memory else "failed", _first_line(error))


def in_this_process(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls `function` as a `Worker` would, but with no guard against a crash or a hang."""
    try:
        return function(*arguments)
    except Exception as error:  # whatever the compiler or the driver raises is the finding
        raise BackendError(f"{type(error).__name__}: {error}") from error


def compare(case: Case, expected: Sequence[np.ndarray], interpret: bool) -> Checked:
    """Runs the kernel, which must be within rounding of `expected` and give the same bits each time."""
    operands = jax.device_put(case.operands())
    kernel = jax.jit(lambda *operands: case.by_kernel(*operands, interpret=interpret))
    count = _RUNS_ON_A_GPU if device_of().platform == "gpu" and not interpret else 1
    first = jax.device_get(kernel(*operands))
    error = max(map(relative_error, first, expected))
    for _ in range(count - 1):
        again = jax.device_get(kernel(*operands))
        if case.is_ours and any(a.tobytes() != b.tobytes() for a, b in zip(first, again, strict=True)):
            return Checked(str(case), "failed", f"{count} runs did not all give the same bits")
        error = max(error, *map(relative_error, again, expected))
    allowed = tolerance(case.dtype)
    status = "ok" if error <= allowed else "failed"
    return Checked(str(case), status, f"error {error:.1e}, allowed {allowed:.1e}")


def _expectation(case: Case, interpret: bool) -> tuple[str | None, list[np.ndarray]]:
    """Returns why the kernel cannot run here, or else None and the results that XLA gives."""
    if obstacle := case.obstacle(device_of(), interpret=interpret):
        return obstacle, []
    with jax.default_matmul_precision("highest"):
        return None, jax.device_get(list(jax.jit(case.by_xla)(*case.operands())))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:400]
