"""The search for the fastest job that trains on the same batch, over recomputation, microbatches and mesh.

A compile takes a minute or more, so all jobs are guessed at, and the most promising are compiled in turn.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardax.errors import ShardaxError
from shardax.models.decoder import Decoder
from shardax.parallel.recompute import POLICIES, Recompute
from shardax.sizing.gpus import parse_gpus
from shardax.sizing.guesses import Guess, Guesser
from shardax.sizing.jobs import Job
from shardax.sizing.meshes import Parallelism, parallelisms
from shardax.sizing.report import Attempt, Fit

_MEMORY_SLACK = 1.1  # a job that is guessed to need so much of the memory may still fit
_TIME_SLACK = 1.03  # and one that is guessed so much slower than the best may still be faster
_MOST_HOPEFUL = 0.85  # so may one that is guessed at less than this share of the best's compiled time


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
            is_priced = report.time.uncounted_loops <= uncounted
            waiting = _still_promising(waiting, candidate, report, is_priced)
            if report.fits and is_priced and (not best.fits or report.time.seconds < best.time.seconds):
                best = report
        longest = max(longest, time.monotonic() - start)
        on_attempt(attempts[-1])

    return dataclasses.replace(best, attempts=tuple(attempts), untried=len(waiting))


def grade_that_may_fit(job: Job, model: Decoder, report: Fit) -> Recompute:
    """Returns the grade of recomputation below that of `job` that keeps most and is guessed to fit, or "full"."""
    guesser, given = _guesser_for(job, model, report)
    grades = list(POLICIES)
    lower = grades[grades.index("full") + 1 : grades.index(str(job.recompute))]
    for grade in reversed(lower):
        leaner = dataclasses.replace(job, recompute=grade)  # type: ignore[arg-type]
        if _MEMORY_SLACK * guesser.guess(leaner, given).nbytes <= report.usable_bytes:
            return leaner.recompute
    return "full"


def _candidates(job: Job, model: Decoder, report: Fit) -> list[_Candidate]:
    """Returns the other jobs that may fit and may be faster than `job`, the most promising first."""
    count, gpu = parse_gpus(job.gpus)
    guesser, given = _guesser_for(job, model, report)
    all_rows = job.rows * given.row_groups

    meshes = [(job, given)]
    if job.mesh is None and job.layouts is None:
        others = (split for split in parallelisms(count, model.architecture, job.tokens) if split != given)
        meshes += [(_on(split, job, all_rows), split) for split in others if all_rows % split.row_groups == 0]
    candidates = [
        _Candidate(variant, guesser.guess(variant, split))
        for placed, split in meshes
        for variant in _variants(placed, count)
        if variant != job
    ]
    slowest = _TIME_SLACK * guesser.guess(job, given).seconds if report.fits else math.inf
    most_bytes = _MEMORY_SLACK * gpu.usable_bytes
    promising = (
        each for each in candidates if each.guess.nbytes <= most_bytes and each.guess.seconds <= slowest
    )
    return sorted(promising, key=lambda each: (each.guess.seconds, each.guess.nbytes))


def _guesser_for(job: Job, model: Decoder, report: Fit) -> tuple[Guesser, Parallelism]:
    """Returns a guesser, and what to take the mesh of `job` for. Of a user's axes only "ep" and "seq" go by name."""
    count, gpu = parse_gpus(job.gpus)
    assert report.time.tokens is not None
    row_groups = report.time.tokens // (job.tokens * job.rows)
    experts = math.gcd(job.mesh_axes.get("ep", 1), row_groups)
    tensor = count // (row_groups * job.row_parts)
    given = Parallelism(fsdp=row_groups // experts, seq=job.row_parts, ep=experts, tp=tensor)
    state_bytes = (report.state_bytes + report.gradient_bytes) * count
    return Guesser(model, gpu, report.time.tokens / count, state_bytes), given


def _on(split: Parallelism, job: Job, all_rows: int) -> Job:
    rows = all_rows // split.row_groups
    return dataclasses.replace(
        job, mesh=split.mesh, layouts=split.layouts, rows=rows, split_rows=1, microbatches=1
    )


def _variants(job: Job, gpus: int) -> Iterator[Job]:
    divisors = (count for count in range(1, job.rows + 1) if job.rows % count == 0)
    for microbatches in divisors:
        for recompute in POLICIES:
            for overlap in (True, False) if gpus > 1 else (job.overlap,):
                changes = {"microbatches": microbatches, "recompute": recompute, "overlap": overlap}
                yield dataclasses.replace(job, **changes)  # type: ignore[arg-type]


def _still_promising(
    waiting: list[_Candidate], tried: _Candidate, report: Fit, is_priced: bool
) -> list[_Candidate]:
    """Returns those of `waiting` that the `report` on `tried` does not rule out."""

    def is_ruled_out(other: _Candidate) -> bool:
        is_alike = other.job.mesh == tried.job.mesh and other.job.overlap == tried.job.overlap
        if not is_priced:
            return is_alike
        if report.fits:
            return other.guess.seconds > max(
                _TIME_SLACK * tried.guess.seconds, _MOST_HOPEFUL * report.time.seconds
            )
        return is_alike and other.guess.nbytes >= tried.guess.nbytes

    return [other for other in waiting if not is_ruled_out(other)]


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
