"""Choosing a back end by device, format and shape."""

import warnings

import jax.numpy as jnp

from shardax.errors import BackendError, ShardaxWarning
from shardax.kernels.problems import Choice, Problem

IMPLEMENTATIONS = ("reference", "xla", "pallas", "interpret")
_MOST_FUSED_ROWS = 4


def choose(problem: Problem, implementation: str | Choice | None, *, announce: bool = False) -> Choice:
    if implementation == "reference":
        return Choice("reference", "dense", reason="it was asked for")
    return xla_choice(problem, "")


def xla_choice(problem: Problem, why: str = "") -> Choice:
    if problem.format is None:
        return Choice("xla", "dense", reason="the weight is not packed")
    few = problem.rows <= (2 * problem.experts or _MOST_FUSED_ROWS) and not problem.transposed
    return Choice("xla", "fused" if few else "blocked", reason="this is a CPU")
