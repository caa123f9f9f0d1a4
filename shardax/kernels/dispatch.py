"""Choosing a back end by device, format and shape."""

import dataclasses
import math

import jax.numpy as jnp

from shardax.errors import BackendError
from shardax.kernels import slower
from shardax.kernels.mosaic.limits import (
    KERNELS,
    fit_tiles,
    kernel_obstacle,
    memory_obstacle,
    rows_per_matrix,
    tiles_obstacle,
)
from shardax.kernels.problems import Choice, Device, Problem
from shardax.kernels.product_case import ProductCase
from shardax.kernels.table import TableRow, tables
from shardax.kernels.trust.first_use import check_status, first_use_obstacle

IMPLEMENTATIONS = ("reference", "xla", "pallas", "interpret")

_ASKED = "it was asked for"
_MOST_FUSED_ROWS = 4
_MOST_FUSED_ROWS_PER_EXPERT = 2
_INTERPRETED = Device("gpu", architecture=90, cores=2)  # few cores, as it runs one block after another


def choose(problem: Problem, implementation: str | Choice | None, *, announce: bool = False) -> Choice:
    """Returns the kernel for `problem`. A GPU kernel is first checked on the device, unless it has been already.

    Set `announce` for a product that will really run. The choice is then agreed with the other processes, and a
    slower path gives a warning.
    """
    if not announce:
        problem = dataclasses.replace(problem, device=problem.device.alone)
    choice, fallback_cause = _preferred(problem, implementation)
    is_empty = problem.rows * problem.inputs * problem.outputs == 0
    if choice.implementation == "pallas" and not is_empty:
        assert choice.tiles is not None
        case = ProductCase.like(problem, choice.kernel, choice.tiles)
        fallback_cause = first_use_obstacle(case, problem.device)
        if fallback_cause is None:
            reason = f"{choice.reason or _ASKED}; {check_status(problem.device)}"
            return dataclasses.replace(choice, reason=reason)
        if implementation is not None:
            raise BackendError(f"pallas ({choice.kernel}) cannot run: {fallback_cause}. Pass None or 'xla'.")
        choice = _xla_choice(problem, fallback_cause)
    if fallback_cause and announce:
        what = f"A packed product on {problem.device} takes the slower XLA path"
        slower.announce(what, fallback_cause, "Pass implementation='xla' to accept that.")
    return choice


def _preferred(problem: Problem, implementation: str | Choice | None) -> tuple[Choice, str | None]:
    """Returns the choice before any check on the device, and the cause if an accelerator has to fall back to XLA."""
    if isinstance(implementation, Choice):
        if reason := _choice_obstacle(problem, implementation):
            raise BackendError(
                f"{implementation.implementation} ({implementation.kernel}) cannot run: {reason}."
            )
        return implementation, None
    if implementation == "reference":
        return Choice("reference", "dense", reason=_ASKED), None
    if implementation == "xla":
        return _xla_choice(problem, _ASKED), None
    if implementation in ("pallas", "interpret"):
        return _requested_kernel(problem, implementation), None
    if implementation is not None:
        raise BackendError(
            f"implementation must be None or one of {IMPLEMENTATIONS}, not {implementation!r}."
        )
    if problem.format is None or problem.device.platform == "cpu":
        return _xla_choice(problem, f"this is {problem.device}"), None
    cause: str | None = "only NVIDIA GPUs have kernels"
    if problem.device.architecture:
        cause = kernel_obstacle("decode", problem)
    if cause is None:
        return _from_table(problem, "pallas"), None
    return _xla_choice(problem, cause), cause


def _xla_choice(problem: Problem, cause: str) -> Choice:
    """Returns the XLA kernel that suits `problem`. `cause` says why it gets no GPU kernel."""
    most = _MOST_FUSED_ROWS
    if problem.experts:
        most = _MOST_FUSED_ROWS_PER_EXPERT * problem.experts
    few_for_experts = problem.experts and problem.rows <= most and problem.device.platform == "cpu"
    if problem.format is None and not few_for_experts:
        return Choice("xla", "dense", reason="the weight is not packed")
    if problem.format is not None and problem.dtype == jnp.float64:
        return Choice("reference", "dense", reason="the other back ends sum in float32, and x is float64")
    if problem.transposed:
        return Choice("xla", "blocked", reason=f"{cause}; the weight is grouped along its outputs")
    if problem.rows <= most:
        return Choice("xla", "fused", reason=f"{cause}; there are at most {most} rows")
    return Choice("xla", "blocked", reason=f"{cause}; there are more than {most} rows")


def _from_table(problem: Problem, implementation: str, *, allow_xla: bool = True) -> Choice:
    """Returns the choice of the first table entry that covers `problem` and can run it.

    Without `allow_xla` the entries for XLA are skipped, and the last resort is the kernel for the most rows.
    """

    def can_run(entry: TableRow) -> bool:
        if entry.tiles is None:
            return False
        return not kernel_obstacle(entry.kernel, problem, interpret=implementation == "interpret")

    def kernel_choice(entry: TableRow, reason: str) -> Choice:
        assert entry.tiles is not None
        tiles = fit_tiles(entry.kernel, entry.tiles, entry.blocks_a_core, problem)
        return Choice(implementation, entry.kernel, tiles, reason)

    for table in tables():
        for entry in table.entries:
            if not entry.covers(problem):
                continue
            reason = f"{table.name} gives it for {rows_per_matrix(problem)} rows on {problem.device}"
            if entry.tiles is None and allow_xla:
                return _xla_choice(problem, reason)
            if can_run(entry):
                return kernel_choice(entry, reason)
    built_in = tables()[-1]
    tallest = max(filter(can_run, built_in.entries), key=lambda entry: entry.most_rows or math.inf)
    return kernel_choice(tallest, f"{_ASKED}, though XLA may be faster for this many rows")


def _requested_kernel(problem: Problem, implementation: str) -> Choice:
    """Returns a GPU kernel for a caller who asked for "pallas" or "interpret", or raises if none can run."""
    interpret = implementation == "interpret"
    if interpret:
        problem = dataclasses.replace(problem, device=_INTERPRETED)
    if reason := kernel_obstacle("decode", problem, interpret=interpret):
        raise BackendError(f"implementation={implementation!r} cannot run: {reason}. Pass None or 'xla'.")
    return _from_table(problem, implementation, allow_xla=False)


def _choice_obstacle(problem: Problem, choice: Choice) -> str | None:
    """Returns why a caller's own `choice` cannot run `problem`, or None if it can."""
    if choice.implementation == "reference":
        return None
    if choice.implementation == "xla" and choice.kernel in _xla_kernels(problem):
        return None
    if choice.implementation in ("pallas", "interpret") and choice.kernel in KERNELS and choice.tiles:
        interpret = choice.implementation == "interpret"
        if interpret:
            problem = dataclasses.replace(problem, device=_INTERPRETED)
        return (
            kernel_obstacle(choice.kernel, problem, interpret=interpret)
            or tiles_obstacle(choice.kernel, choice.tiles)
            or memory_obstacle(choice.kernel, choice.tiles, problem)
        )
    return "there is no such kernel for these operands"


def _xla_kernels(problem: Problem) -> tuple[str, ...]:
    """Returns the names of the XLA kernels that can run `problem`."""
    if problem.format is None:
        return ("fused", "dense") if problem.experts else ("dense",)
    return ("blocked",) if problem.transposed else ("fused", "blocked")
