"""`fit`: the training step of a built-in decoder on absent GPUs, and the search for one that fits."""

import dataclasses
import math
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardax.errors import ConfigError, ShardaxError
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import AnyMesh
from shardax.models.architecture import Architecture
from shardax.models.layers.routed import Routed
from shardax.nn.selection import Formats
from shardax.parallel.recompute import Recompute
from shardax.quant.formats import Affine
from shardax.sizing.fastest import fastest_job, grade_that_may_fit
from shardax.sizing.gpus import absent_mesh, parse_gpus
from shardax.sizing.jobs import Job, ModelSource, model_source
from shardax.sizing.meshes import SHORTEST_RUN
from shardax.sizing.model_flops import flops_per_token
from shardax.sizing.report import Attempt, Fit, in_gib
from shardax.sizing.settings import settings_of
from shardax.sizing.state_bytes import state_bytes
from shardax.sizing.step_fit import fit_step, overlap_options

_MOST_TRIALS = 3
_SHORTEST_ROW = 128


def fit(
    source: Any,
    gpus: str,
    *,
    tokens: int,
    rows: int = 1,
    packed: bool = False,
    split_rows: int = 1,
    fp8: bool = False,
    optimizer: str = "adamw",
    lora: int | None = None,
    lora_targets: str | Sequence[str] = "*_proj",
    quantize: Formats | None = None,
    dtype: Any = None,
    mesh: Mapping[str, int] | AnyMesh | None = None,
    layouts: Layouts | None = None,
    recompute: Recompute = "full",
    microbatches: int = 1,
    offload: str | None = None,
    overlap: bool = False,
    search: bool = True,
    fastest: bool = False,
    time_limit: float = 600,
    progress: bool = False,
    revision: str | None = None,
) -> Fit:
    """Compiles a built-in model's training step for absent GPUs, and reports its memory and its time.

        print(sx.sizing.fit("config.json", "8xH100", tokens=8192, rows=2))

    The step takes the mean of `model.log_probs`, computes in bfloat16 and donates its state.

    Args:
        source: A config as a dict or a file, a folder or a Hub name. No weight is read.
        gpus: As for `absent_mesh`.
        tokens: In each row.
        rows: For each GPU, or for each group of them that is tensor parallel or splits its rows.
        packed: Whether the rows have `segment_ids`.
        split_rows: Over how many GPUs each row is split. A mesh axis "seq" says the same.
        fp8: Whether the large products are in FP8, as after `sx.nn.with_fp8`.
        optimizer: "adamw", "lion", "sgd", "adafactor" or "muon".
        lora: The rank of adapters on `lora_targets`, which are then all that trains.
        quantize: The format of the frozen weights, or `{glob: format}`.
        dtype: Of the stored weights: by default float32, and with `lora` bfloat16.
        mesh: The size of each axis, or a mesh that has them. By default there is one, "fsdp".
        layouts: By default flat shards over all axes.
        recompute: As for `sx.apply_layers`.
        microbatches: As for `sx.value_and_grad`.
        offload: What lies in host memory: "optimizer", or the frozen "weights".
        overlap: Whether to compile with the XLA flags that overlap gathers with computing.
        search: Whether, if it does not fit, to compile up to three leaner jobs for one that does.
        fastest: Whether to search recomputation, microbatches, `overlap` and, unless a mesh or layouts are given,
            the mesh. The report is that of the fastest job found that trains on the same batch.
        time_limit: The seconds for that search. The job as given is compiled in any case.
        progress: Whether that search writes each job's result to stderr.
        revision: The branch, tag or commit of a Hub name.
    """
    job = Job(
        gpus=gpus,
        tokens=tokens,
        rows=rows,
        packed=packed,
        split_rows=split_rows,
        fp8=fp8,
        optimizer=optimizer,
        lora=lora,
        lora_targets=lora_targets,
        quantize=quantize,
        dtype=dtype,
        mesh=mesh.shape if isinstance(mesh, AnyMesh) else mesh,
        layouts=layouts,
        recompute=recompute,
        microbatches=microbatches,
        offload=offload,
        overlap=overlap,
    )
    if not isinstance(time_limit, numbers.Real) or not time_limit >= 0:
        raise ConfigError(f"time_limit must be a number of seconds, but is {time_limit!r}.")
    source = model_source(source, revision, quantizes=quantize is not None)
    state = _state_of(job, source)

    def compile_job(other: Job) -> Fit:
        return compiled_job(other, state if other is job else _state_of(other, source))

    def on_attempt(attempt: Attempt) -> None:
        if progress:
            print(attempt, file=sys.stderr, flush=True)

    if fastest:
        return fastest_job(job, state["model"], compile_job, time_limit, on_attempt)
    report = compile_job(job)
    if report.fits or not search:
        return report
    grade: Recompute = "full"
    if job.recompute in ("projections", "selective", "none"):
        grade = grade_that_may_fit(job, state["model"], report)
    return dataclasses.replace(report, remedies=(_searched(job, source, report, grade), *report.remedies))


def compiled_job(job: Job, state: dict[str, Any]) -> Fit:
    model = state["model"]
    batch = job.abstract_batch(model, _mesh_of(job))
    options = overlap_options() if job.overlap else None
    report = fit_step(
        job.step(batch["tokens"]),
        model,
        state["optimizer"],
        batch,
        gpus=job.gpus,
        compiler_options=options,
        tokens=math.prod(batch["tokens"].shape),
        flops_per_token=flops_per_token(model, job.tokens),
    )
    notes = (*report.notes, *_notes(job, model.architecture, report))
    return dataclasses.replace(report, notes=notes, settings=settings_of(job, batch["tokens"]))


def _state_of(job: Job, source: ModelSource) -> dict[str, Any]:
    return job.abstract_state(source, _mesh_of(job))


def _mesh_of(job: Job) -> AnyMesh:
    return absent_mesh(job.gpus, job.mesh_axes).abstract_mesh  # on which a layout can name host memory


def _notes(job: Job, architecture: Architecture, report: Fit) -> Iterator[str]:
    if job.packed:
        yield "A packed row is priced as one document. Shorter documents take less time in attention."
    has_experts = any(isinstance(layer.feed_forward, Routed) for layer in architecture.layers)
    if has_experts and "all-to-all" in report.bytes_sent:
        yield "Tokens reach their experts in one round here. An uneven load sends more, in the same memory."


def _searched(job: Job, source: ModelSource, report: Fit, grade: Recompute) -> str:
    """Returns the first of ever leaner jobs that fits. One whose state and layer inputs are too much is passed over."""
    changes: dict[str, Any] = {}
    usable = parse_gpus(job.gpus)[1].usable_bytes
    trials = 0

    def described() -> str:
        return ", ".join(f"{name}={value!r}" for name, value in changes.items())

    for change in _leaner(job, source, grade):
        if all(changes.get(name, getattr(job, name)) == value for name, value in change.items()):
            continue
        try:
            state = _state_of(leaner := dataclasses.replace(job, **changes | change), source)
        except ShardaxError:  # the layouts may not cover adapters, or the groups not divide a weight
            continue
        changes |= change
        if _least_bytes(leaner, state) > usable:
            continue
        if (report := compiled_job(leaner, state)).fits:
            return _found(described(), report)
        if (trials := trials + 1) == _MOST_TRIALS - 1:
            break
    # Temporaries grow no faster than the tokens, so this is the longest row that may fit.
    share = (usable - report.state_bytes - report.gradient_bytes) / max(report.temporary_bytes, 1)
    if share * job.tokens >= 2 * _SHORTEST_ROW:
        changes["tokens"] = 1 << int(0.75 * share * job.tokens).bit_length() - 1
        shorter = dataclasses.replace(job, **changes)
        if (report := compiled_job(shorter, _state_of(shorter, source))).fits:
            return _found(described(), report)
    return f"No leaner job was found to fit these GPUs{f', even with {described()}' if changes else ''}."


def _found(changes: str, report: Fit) -> str:
    host = f", and {in_gib(report.host_bytes)} on the host" if report.host_bytes else ""
    variables = " and ".join(f"{name}={value}" for name, value in report.environment.items())
    needs = f" It needs {variables}." if variables else ""
    return f"With {changes}: {in_gib(report.bytes_per_device)}{host}, compiled.{needs}"


def _leaner(job: Job, source: ModelSource, grade: Recompute) -> Iterator[dict[str, Any]]:
    """Changes that add up, from recomputing by `grade` on. Those that leave the result as it is come first."""
    if grade != "full":
        yield {"recompute": grade}
    first: dict[str, Any] = {} if job.recompute in ("full", "offload") else {"recompute": "full"}
    if first := first | ({"microbatches": job.rows} if job.microbatches < job.rows else {}):
        yield first
    if (parts := _parts_of_a_long_row(job)) > 1:
        yield {"split_rows": parts, "rows": job.rows * parts, "microbatches": job.rows * parts}
    if job.recompute != "offload":
        yield {"recompute": "offload"}
    if job.offload is None:
        yield {"offload": "optimizer" if job.lora is None else "weights"}
    if job.lora is None:
        yield {"lora": 16, "offload": None, "recompute": "full"}
    if job.quantize is None and not isinstance(source, Checkpoint):
        yield {"quantize": Affine(4, 64)}
    if job.lora is None:
        yield {"recompute": "offload"}


def _parts_of_a_long_row(job: Job) -> int:
    """Returns over how many GPUs to split rows that are whole on the default mesh."""
    if job.mesh is not None or job.layouts is not None or job.split_rows > 1:
        return 1
    count = parse_gpus(job.gpus)[0]
    most = min(count, job.tokens // (4 * SHORTEST_RUN))
    return max((parts for parts in range(1, most + 1) if count % parts == 0), default=1)


def _least_bytes(job: Job, state: dict[str, Any]) -> int:
    architecture = state["model"].architecture
    tokens = job.tokens * job.rows // (job.microbatches * job.row_parts)
    inputs = 2 * len(architecture.layers) * architecture.hidden * tokens
    return int(state_bytes(state)[:, :-1].sum(axis=1).max()) + inputs * (job.recompute != "offload")
