"""The search for the fastest job that trains on the same batch, over recomputation, microbatches and mesh.

A compile takes a minute or more, so all jobs are ranked by a rough guess, and the best are compiled in turn.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from shardax.errors import ShardaxError
from shardax.limits import MAX_TOKENS
from shardax.models.decoder import Decoder
from shardax.parallel.recompute import POLICIES, Recompute
from shardax.sizing.gpus import parse_gpus
from shardax.sizing.guesses import Guess, Guesser
from shardax.sizing.jobs import Job
from shardax.sizing.meshes import Parallelism, divisors, parallelisms
from shardax.sizing.report import Attempt, Fit

_GRADES = cast("list[Recompute]", list(POLICIES))  # from the least memory to the least time

# Guesses are rough. A job may fit though it is guessed to need this multiple of the memory.
_MEMORY_SLACK = 1.1
# A job may beat another though its guessed time is this multiple of the other's guessed time,
_GUESSED_TIME_SLACK = 1.03
# or this multiple of the other's compiled time.
_COMPILED_TIME_SLACK = 0.85


class _Candidate(NamedTuple):
    job: Job
    guess: Guess


def fastest_job(
    job: Job,
    model: Decoder,
    compile_job: Callable[[Job], Fit],
    time_limit: float,
    on_attempt: Callable[[Attempt], None],
) -> Fit:
    """Returns the report of the fastest job that was found to fit, or of `job` if none was.

    `job` is always compiled. Another compile starts only if the longest so far would end within `time_limit` seconds.
    """
    start = time.monotonic()
    deadline = start + time_limit
    best = compile_job(job)
    longest = time.monotonic() - start
    attempts = [_attempt(job, best)]
    on_attempt(attempts[0])
    uncounted = best.time.uncounted_loops
    waiting = _candidates(job, model, best)

    while waiting and time.monotonic() + longest <= deadline:
        candidate = waiting.pop(0)
        start = time.monotonic()
        try:
            report = compile_job(candidate.job)
        except ShardaxError as error:  # the mesh may not divide a packed weight
            attempts.append(Attempt(_described(candidate.job), refusal=str(error)))
            waiting = [each for each in waiting if each.job.mesh != candidate.job.mesh]
        else:
            attempts.append(_attempt(candidate.job, report))
            if report.time.uncounted_loops > uncounted:  # its time is too low by an unknown amount
                waiting = [each for each in waiting if not _compile_alike(each.job, candidate.job)]
            else:
                waiting = [each for each in waiting if not _is_ruled_out(each, candidate, report)]
                if _is_better(report, best):
                    best = report
        longest = max(longest, time.monotonic() - start)
        on_attempt(attempts[-1])

    return dataclasses.replace(best, attempts=tuple(attempts), untried=len(waiting))


def grade_that_may_fit(job: Job, model: Decoder, report: Fit) -> Recompute:
    """Returns the fastest grade of recomputation that is leaner than the job's and guessed to fit, or "full"."""
    guesser, parallelism = _guesser_for(job, model, report)
    leaner_grades = _GRADES[_GRADES.index("full") + 1 : _GRADES.index(job.recompute)]
    for grade in reversed(leaner_grades):
        guess = guesser.guess(dataclasses.replace(job, recompute=grade), parallelism)
        if _MEMORY_SLACK * guess.nbytes <= report.usable_bytes:
            return grade
    return "full"


def _candidates(job: Job, model: Decoder, report: Fit) -> list[_Candidate]:
    """Returns the other jobs that may fit and may be faster than `job`, the most promising first."""
    count, gpu = parse_gpus(job.gpus)
    guesser, original = _guesser_for(job, model, report)
    max_bytes = _MEMORY_SLACK * gpu.usable_bytes
    max_seconds = math.inf
    if report.fits:
        max_seconds = _GUESSED_TIME_SLACK * guesser.guess(job, original).seconds

    candidates = []
    for on_mesh, parallelism in _on_each_mesh(job, original, model):
        for variant in _variants(on_mesh, count):
            guess = guesser.guess(variant, parallelism)
            if variant != job and guess.nbytes <= max_bytes and guess.seconds <= max_seconds:
                candidates.append(_Candidate(variant, guess))
    return sorted(candidates, key=lambda each: (each.guess.seconds, each.guess.nbytes))


def _guesser_for(job: Job, model: Decoder, report: Fit) -> tuple[Guesser, Parallelism]:
    """Returns a guesser, and the parallelism of the job's mesh.

    A user's axes can have any names, so only "ep" and "seq" are read by name. The rest follows from the batch size.
    """
    count, gpu = parse_gpus(job.gpus)
    assert report.time.tokens is not None
    row_groups = report.time.tokens // (job.tokens * job.rows)
    experts = math.gcd(job.mesh_axes.get("ep", 1), row_groups)
    tensor = count // (row_groups * job.row_parts)
    parallelism = Parallelism(fsdp=row_groups // experts, seq=job.row_parts, ep=experts, tp=tensor)
    state_bytes = (report.state_bytes + report.gradient_bytes) * count
    return Guesser(model, gpu, report.time.tokens / count, state_bytes), parallelism


def _on_each_mesh(job: Job, original: Parallelism, model: Decoder) -> Iterator[tuple[Job, Parallelism]]:
    """Yields `job` and, unless it names its mesh or layouts, the jobs with the same batch on other meshes."""
    yield job, original
    if job.mesh is not None or job.layouts is not None:
        return
    count, _ = parse_gpus(job.gpus)
    batch_rows = job.rows * original.row_groups
    for other in parallelisms(count, model.architecture, job.tokens):
        if other == original or batch_rows % other.row_groups:
            continue
        rows = batch_rows // other.row_groups
        if rows * job.tokens > MAX_TOKENS * other.seq:
            continue
        moved = dataclasses.replace(
            job, mesh=other.mesh, layouts=other.layouts, rows=rows, split_rows=1, microbatches=1
        )
        yield moved, other


def _variants(job: Job, gpus: int) -> Iterator[Job]:
    """Yields `job` with each choice of microbatches, recomputation and overlap."""
    overlaps = (True, False) if gpus > 1 else (job.overlap,)
    for microbatches, recompute, overlap in itertools.product(divisors(job.rows), _GRADES, overlaps):
        yield dataclasses.replace(job, microbatches=microbatches, recompute=recompute, overlap=overlap)


def _is_ruled_out(other: _Candidate, tried: _Candidate, report: Fit) -> bool:
    """Returns whether the `report` on `tried` shows that `other` would be slower, or would not fit either."""
    if not report.fits:
        return _compile_alike(other.job, tried.job) and other.guess.nbytes >= tried.guess.nbytes
    max_seconds = max(_GUESSED_TIME_SLACK * tried.guess.seconds, _COMPILED_TIME_SLACK * report.time.seconds)
    return other.guess.seconds > max_seconds


def _compile_alike(a: Job, b: Job) -> bool:
    """Returns whether two jobs have the same mesh and compiler options."""
    return a.mesh == b.mesh and a.overlap == b.overlap


def _is_better(report: Fit, best: Fit) -> bool:
    if not report.fits:
        return False
    return not best.fits or report.time.seconds < best.time.seconds


def _attempt(job: Job, report: Fit) -> Attempt:
    seconds = None if report.time.uncounted_loops else report.time.seconds
    return Attempt(_described(job), report.bytes_per_device, report.fits, seconds)


def _described(job: Job) -> str:
    mesh = " ".join(f"{name}={size}" for name, size in job.mesh_axes.items())
    recompute = "own policy" if callable(job.recompute) else job.recompute
    words = [mesh, f"recompute {recompute}"]
    if job.microbatches > 1:
        words.append(f"{job.microbatches} microbatches")
    if job.overlap:
        words.append("overlap")
    return ", ".join(words)
