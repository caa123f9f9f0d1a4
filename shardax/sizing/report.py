"""What compiling a step for absent GPUs has found."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from shardax.shown import Shown
from shardax.sizing.gpus import USABLE_SHARE
from shardax.sizing.step_time import StepTime, in_time

POOL_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
OLD_POOL_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses to start with both
HOST_POOL_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"

_DEFAULT_SHARE = 0.75
_DEFAULT_HOST_GIBIBYTES = 64  # for each GPU


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One job that the search for the fastest has compiled.

    Attributes:
        job: Its mesh and settings, in words.
        seconds: Of its step. None if a loop of unknown length leaves that open.
        refusal: Why it could not be compiled, if so.
    """

    job: str
    bytes_per_device: int = 0
    fits: bool = False
    seconds: float | None = None
    refusal: str | None = None

    def __str__(self) -> str:
        if self.refusal is not None:
            return f"{self.job}: cannot be built. {self.refusal}"
        if not self.fits:
            return f"{self.job}: {in_gib(self.bytes_per_device)}, does not fit"
        time = "a loop of unknown length" if self.seconds is None else in_time(self.seconds)
        return f"{self.job}: {in_gib(self.bytes_per_device)}, {time}"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Fit(Shown):
    """One step's bytes for each GPU, which are the compiler's figures, and its estimated time. Nothing has run.

    Attributes:
        gpus: Such as "8xH100".
        usable_bytes: 95% of the memory that CUDA sees on a GPU.
        state_bytes: The step's arguments on the device, and its results that replace none of them.
        gradient_bytes: The shards of the gradients, if the arguments hold an optimizer.
        temporary_bytes: All else at the peak: activations, gathered weights and logits.
        host_bytes: Pinned host memory, for what is offloaded.
        bytes_sent: In one step, by kind of collective, as in a ring.
        bytes_overlapped: Those of them that are under way while a matrix product runs.
        open_loops: Loops of unknown length. In each round of one, the GPU waits for the host.
        time: The estimated seconds of a step, and their parts.
        notes: Where a real run differs.
        remedies: If it does not fit, what would, each as a sentence.
        settings: For a built-in model, the Python that makes this step.
        attempts: What the search for the fastest job has compiled, in turn.
        untried: How many promising jobs its time limit has left.
    """

    gpus: str
    usable_bytes: int
    state_bytes: int
    gradient_bytes: int
    temporary_bytes: int
    host_bytes: int
    bytes_sent: Mapping[str, int]
    bytes_overlapped: Mapping[str, int]
    open_loops: int
    time: StepTime
    notes: tuple[str, ...] = ()
    remedies: tuple[str, ...] = ()
    settings: str = ""
    attempts: tuple[Attempt, ...] = ()
    untried: int = 0

    @property
    def bytes_per_device(self) -> int:
        """The state, gradients and temporaries together."""
        return self.state_bytes + self.gradient_bytes + self.temporary_bytes

    @property
    def fits(self) -> bool:
        """Whether `bytes_per_device` is within `usable_bytes`."""
        return self.bytes_per_device <= self.usable_bytes

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that a real run needs, as XLA's default limits are too low for it."""
        variables = {}
        if self.bytes_per_device > self.usable_bytes / USABLE_SHARE * _DEFAULT_SHARE:
            variables[POOL_VARIABLE] = str(USABLE_SHARE)
        # That pool grows by regions that double in size, so it can take twice what it holds.
        host_gibibytes = math.ceil(2 * self.host_bytes / 2**30)
        if host_gibibytes > _DEFAULT_HOST_GIBIBYTES:
            variables[HOST_POOL_VARIABLE] = str(host_gibibytes)
        return variables

    def as_dict(self) -> dict[str, Any]:
        """Returns every figure, as `shardax fit --json` prints it."""
        derived = {
            "fits": self.fits,
            "bytes_per_device": self.bytes_per_device,
            "environment": self.environment,
        }
        return derived | dataclasses.asdict(self) | {"time": self.time.as_dict()}

    def __repr__(self) -> str:
        return self._figure().text


def in_gib(nbytes: float) -> str:
    """Bytes in the unit of a GPU's memory."""
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"
