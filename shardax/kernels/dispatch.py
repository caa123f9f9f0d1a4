"""Choosing a back end by device, format and shape."""

import dataclasses
import math
import warnings

import jax.numpy as jnp

from shardax.errors import BackendError, ShardaxWarning
from shardax.kernels.mosaic.limits import (
    KERNELS,
    fitted,
    memory_obstacle,
    obstacle,
    rows_a_weight,
    tiles_obstacle,
)
from shardax.kernels.problems import Choice, Device, Problem
from shardax.kernels.table import tables

IMPLEMENTATIONS = ("reference", "xla", "pallas", "interpret")

_ASKED = "it was asked for"
_MOST_FUSED_ROWS = 4
_MOST_FUSED_ROWS_AN_EXPERT = 2
_INTERPRETED = Device("gpu", architecture=90, cores=2)  # few cores, as it runs one block after another
_announced: set[str] = set()


def choose(problem: Problem, implementation: str | Choice | None, *, announce: bool = False) -> Choice:
    """The kernel for `problem`. With `announce`, an accelerator without one for it warns, once for each cause."""
    if isinstance(implementation, Choice):
        return _vetted(problem, implementation)
    if implementation == "reference":
        return Choice("reference", "dense", reason=_ASKED)
    if implementation == "xla":
        return _in_xla(problem, _ASKED)
    if implementation in ("pallas", "interpret"):
        return _demanded(problem, implementation)
    if implementation is not None:
        raise BackendError(
            f"implementation must be None or one of {IMPLEMENTATIONS}, not {implementation!r}."
        )
    if problem.format is None or problem.device.platform == "cpu":
        return _in_xla(problem, f"this is {problem.device}")
    cause = obstacle("decode", problem) if problem.device.architecture else "only NVIDIA GPUs have kernels"
    if cause is None:
        return _from_table(problem, "pallas")
    if announce and cause not in _announced:
        _announced.add(cause)
        message = f"A packed product on {problem.device} takes the slower XLA path: {cause}."
        warnings.warn(f"{message} Pass implementation='xla' to accept that.", ShardaxWarning, stacklevel=6)
    return _in_xla(problem, cause)


def _in_xla(problem: Problem, cause: str) -> Choice:
    most = _MOST_FUSED_ROWS_AN_EXPERT * problem.experts or _MOST_FUSED_ROWS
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


def _from_table(problem: Problem, implementation: str, *, demanded: bool = False) -> Choice:
    """The first entry that fits. If a kernel is `demanded` and the entry is XLA, the kernel for the most rows."""
    for table in tables():
        for entry in table.entries:
            if not entry.covers(problem):
                continue
            reason = f"{table.name} gives it for {rows_a_weight(problem)} rows on {problem.device}"
            if entry.tiles is None:
                if not demanded:
                    return _in_xla(problem, reason)
            elif not obstacle(entry.kernel, problem, interpret=implementation == "interpret"):
                tiles = fitted(entry.kernel, entry.tiles, entry.blocks_a_core, problem)
                return Choice(implementation, entry.kernel, tiles, reason)
    usable = (entry for entry in tables()[-1].entries if entry.tiles and entry.architecture is None)
    entry = max(
        (entry for entry in usable if not obstacle(entry.kernel, problem, interpret=True)),
        key=lambda entry: entry.most_rows or math.inf,
    )
    assert entry.tiles is not None
    tiles = fitted(entry.kernel, entry.tiles, entry.blocks_a_core, problem)
    return Choice(
        implementation, entry.kernel, tiles, f"{_ASKED}, though XLA may be faster for this many rows"
    )


def _demanded(problem: Problem, implementation: str) -> Choice:
    if implementation == "interpret":
        problem = dataclasses.replace(problem, device=_INTERPRETED)
    if reason := obstacle("decode", problem, interpret=implementation == "interpret"):
        raise BackendError(f"implementation={implementation!r} cannot run: {reason}. Pass None or 'xla'.")
    return _from_table(problem, implementation, demanded=True)


def _vetted(problem: Problem, choice: Choice) -> Choice:
    reason: str | None = "there is no such kernel for these operands"
    if choice.implementation in ("pallas", "interpret") and choice.kernel in KERNELS and choice.tiles:
        interpret = choice.implementation == "interpret"
        problem = dataclasses.replace(problem, device=_INTERPRETED) if interpret else problem
        reason = (
            obstacle(choice.kernel, problem, interpret=interpret)
            or tiles_obstacle(choice.kernel, choice.tiles)
            or memory_obstacle(choice.kernel, choice.tiles, problem)
        )
    elif choice.implementation == "xla":
        packed = ("blocked",) if problem.transposed else ("fused", "blocked")
        dense = ("fused", "dense") if problem.experts else ("dense",)
        reason = None if choice.kernel in (packed if problem.format else dense) else reason
    elif choice.implementation == "reference":
        reason = None
    if reason:
        raise BackendError(f"{choice.implementation} ({choice.kernel}) cannot run: {reason}.")
    return choice
