"""`Fit`: the report on a step that was compiled for absent GPUs."""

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
        seconds: The estimated time of its step, or None if it has a loop of unknown length.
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
    """A step's memory on each GPU, as the compiler gives it, and its estimated time. The step has not run.

    Attributes:
        gpus: The count and the kind, such as "8xH100".
        usable_bytes: 95% of the memory that CUDA sees on a GPU.
        state_bytes: The step's arguments on the device, and its results that replace none of them.
        gradient_bytes: The shards of the gradients, if the arguments hold an optimizer.
        temporary_bytes: All else at the peak: activations, gathered weights and logits.
        host_bytes: The pinned host memory that each GPU needs for what is offloaded.
        bytes_sent: What a GPU sends in one step, by kind of collective, if each runs as a ring.
        bytes_overlapped: The part of `bytes_sent` that is in flight while a matmul runs.
        open_loops: The number of loops of unknown length. In each iteration of one, the GPU waits for the host.
        time: The estimated seconds of a step, and their parts.
        notes: Sentences on how a real run differs.
        remedies: If the step does not fit, a sentence for each change that would make it fit.
        settings: For a built-in model, the Python that makes this step.
        attempts: The jobs that the search for the fastest has compiled, in order.
        untried: The number of promising jobs that the search had no time for.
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
        default_pool_bytes = self.usable_bytes / USABLE_SHARE * _DEFAULT_SHARE
        if self.bytes_per_device > default_pool_bytes:
            variables[POOL_VARIABLE] = str(USABLE_SHARE)
        # The host pool grows by regions that double in size, so it can take twice what it holds.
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
    """Formats bytes as GiB, or as MiB if they are fewer than one GiB."""
    if nbytes >= 2**30:
        return f"{nbytes / 2**30:,.1f} GiB"
    return f"{nbytes / 2**20:,.1f} MiB"
