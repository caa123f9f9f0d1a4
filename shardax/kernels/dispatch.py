"""Choosing a back end by device, format and shape."""

import dataclasses
import math

import jax.numpy as jnp

from shardax.errors import BackendError
from shardax.kernels import slower
from shardax.kernels.mosaic.limits import (
    KERNELS,
    fitted,
    memory_obstacle,
    obstacle,
    rows_a_weight,
    tiles_obstacle,
)
from shardax.kernels.problems import Choice, Device, Problem
from shardax.kernels.product_case import ProductCase
from shardax.kernels.table import tables
from shardax.kernels.trust.first_use import standing, unproven

IMPLEMENTATIONS = ("reference", "xla", "pallas", "interpret")

_ASKED = "it was asked for"
_MOST_FUSED_ROWS = 4
_MOST_FUSED_ROWS_AN_EXPERT = 2
_INTERPRETED = Device("gpu", architecture=90, cores=2)  # few cores, as it runs one block after another


def choose(problem: Problem, implementation: str | Choice | None, *, announce: bool = False) -> Choice:
    """Returns the kernel for `problem`. A GPU kernel is first checked on the device, unless it has been.

    `announce` is for a product that will run. It warns of a slower path, and agrees with the other processes.
    """
    if not announce:
        problem = dataclasses.replace(problem, device=problem.device.alone)
    choice, cause = _unchecked(problem, implementation)
    if choice.implementation == "pallas" and problem.rows * problem.inputs * problem.outputs > 0:
        assert choice.tiles is not None
        cause = unproven(ProductCase.like(problem, choice.kernel, choice.tiles), problem.device)
        if cause is None:
            return dataclasses.replace(
                choice, reason=f"{choice.reason or _ASKED}; {standing(problem.device)}"
            )
        if implementation is not None:
            raise BackendError(f"pallas ({choice.kernel}) cannot run: {cause}. Pass None or 'xla'.")
        choice = _in_xla(problem, cause)
    if cause and announce:
        what = f"A packed product on {problem.device} takes the slower XLA path"
        slower.announce(what, cause, "Pass implementation='xla' to accept that.")
    return choice


def _unchecked(problem: Problem, implementation: str | Choice | None) -> tuple[Choice, str | None]:
    """Returns the choice, and the cause if an accelerator has no kernel for `problem`."""
    if isinstance(implementation, Choice):
        return _vetted(problem, implementation), None
    if implementation == "reference":
        return Choice("reference", "dense", reason=_ASKED), None
    if implementation == "xla":
        return _in_xla(problem, _ASKED), None
    if implementation in ("pallas", "interpret"):
        return _demanded(problem, implementation), None
    if implementation is not None:
        raise BackendError(
            f"implementation must be None or one of {IMPLEMENTATIONS}, not {implementation!r}."
        )
    if problem.format is None or problem.device.platform == "cpu":
        return _in_xla(problem, f"this is {problem.device}"), None
    cause = obstacle("decode", problem) if problem.device.architecture else "only NVIDIA GPUs have kernels"
    if cause is None:
        return _from_table(problem, "pallas"), None
    return _in_xla(problem, cause), cause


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
    """Returns the first entry that fits.

    If a kernel is `demanded` and the entry is XLA, the kernel for the most rows.
    """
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
    usable = [
        entry
        for entry in tables()[-1].entries
        if entry.tiles and not obstacle(entry.kernel, problem, interpret=implementation == "interpret")
    ]
    entry = max(usable, key=lambda entry: entry.most_rows or math.inf)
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
