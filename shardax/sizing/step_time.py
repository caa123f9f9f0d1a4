"""The estimated time of a step."""

import dataclasses

PARTS = {
    "matmuls": "matmuls",
    "attention": "attention",
    "other_kernels": "other kernels",
    "traffic_within_nodes": "traffic within nodes",
    "traffic_between_nodes": "traffic between nodes",
    "host_copies": "host copies",
}
"""The attributes of a `StepTime` that add up to the step, and their names in a report."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepTime:
    """The seconds of one step, in parts. They are estimated from the compiled program, which has not run.

    Attributes:
        matmuls: The time of the kernels that multiply matrices, outside attention.
        attention: The time of attention's kernels, with the masking and merging around them.
        other_kernels: The time of all other kernels, such as norms, activations and the optimizer.
        traffic_within_nodes: The time that collectives among a node's 8 GPUs add. The rest overlaps with kernels.
        traffic_between_nodes: The same for collectives that cross the network.
        host_copies: The same for copies to and from host memory.
        gpus: The number of GPUs.
        peak_flops: One GPU's dense bfloat16 FLOPs a second.
        flops: The FLOPs of all matmuls that one GPU runs, recomputation included.
        opaque_calls: The number of kernels whose arithmetic is not known, so that only their bytes count.
        uncounted_loops: The number of loops whose length depends on data, so that only one iteration counts.
        tokens: The number of tokens in a step, on all GPUs together, if that is known.
        flops_per_token: The model's FLOPs for a token in both passes without recomputation, if they are known.
    """

    matmuls: float
    attention: float
    other_kernels: float
    traffic_within_nodes: float
    traffic_between_nodes: float
    host_copies: float
    gpus: int
    peak_flops: float
    flops: float
    opaque_calls: int = 0
    uncounted_loops: int = 0
    tokens: int | None = None
    flops_per_token: float | None = None

    @property
    def parts(self) -> dict[str, float]:
        """The seconds of each part, by its name in a report."""
        return {label: getattr(self, name) for name, label in PARTS.items()}

    @property
    def seconds(self) -> float:
        """The time of the whole step."""
        return sum(self.parts.values())

    @property
    def tokens_a_second(self) -> float | None:
        """The throughput of all GPUs together, or None if `tokens` is not known."""
        return None if self.tokens is None else self.tokens / self.seconds

    @property
    def share_of_peak(self) -> float:
        """The model's FLOPs against the GPUs' bfloat16 peak (MFU). If those are not known, all of `flops` count."""
        flops = self.flops
        if self.tokens is not None and self.flops_per_token is not None:
            flops = self.tokens * self.flops_per_token / self.gpus
        return flops / (self.seconds * self.peak_flops) if flops else 0.0

    def as_dict(self) -> dict[str, float | None]:
        """Returns every figure, as `shardax fit --json` prints it."""
        derived = {name: getattr(self, name) for name in ("seconds", "tokens_a_second", "share_of_peak")}
        return derived | dataclasses.asdict(self)


def in_time(seconds: float) -> str:
    """Formats a duration in seconds or milliseconds."""
    if seconds >= 10:
        return f"{seconds:,.1f} s"
    if seconds >= 0.01:
        return f"{seconds * 1e3:,.0f} ms"
    return f"{seconds * 1e3:.2f} ms"
