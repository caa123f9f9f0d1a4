"""`fit`: the training step of a built-in decoder on absent GPUs, and the search for one that fits."""

import dataclasses
import math
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jax.typing import DTypeLike

from shardax.api.sources import Source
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
from shardax.sizing.jobs import Job, ModelSource, TrainState, model_source
from shardax.sizing.meshes import MIN_TOKENS_PER_GPU, divisors
from shardax.sizing.model_flops import flops_per_token
from shardax.sizing.report import Attempt, Fit, in_gib
from shardax.sizing.settings import settings_of
from shardax.sizing.state_bytes import device_state_bytes
from shardax.sizing.step_fit import fit_step, overlap_options

_MAX_LEANER_COMPILES = 2  # before one more with shorter rows
_SHORTEST_ROW = 128

_Changes: TypeAlias = dict[str, Any]
"""New values for some fields of a `Job`."""


def fit(
    source: Source,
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
    dtype: DTypeLike | None = None,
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
        gpus: A count and a kind, such as "8xH100". `absent_mesh` lists the kinds.
        tokens: The length of each row.
        rows: The number of rows for each GPU, or for each group of GPUs that is tensor parallel or splits its rows.
        packed: Whether the rows have `segment_ids`.
        split_rows: The number of GPUs over which each row is split. A mesh axis named "seq" does the same.
        fp8: Whether the large products are in FP8, as after `sx.nn.with_fp8`.
        optimizer: "adamw", "lion", "sgd", "adafactor" or "muon".
        lora: The rank of LoRA adapters. If it is given, only the adapters are trained.
        lora_targets: Globs for the layers that get adapters.
        quantize: The format of the frozen weights, or `{glob: format}`.
        dtype: The dtype of the stored weights: by default float32, and with `lora` bfloat16.
        mesh: The size of each axis, or a mesh that has them. By default there is one, "fsdp".
        layouts: The layouts of the model and the optimizer. By default they are flat shards over all axes.
        recompute: What the backward pass computes again, as for `sx.apply_layers`.
        microbatches: The number of parts in which a GPU works through its rows, as in `sx.value_and_grad`.
        offload: What is kept in host memory: "optimizer", or the frozen "weights".
        overlap: Whether to compile with the XLA flags that overlap gathers with computing.
        search: Whether to compile up to three leaner jobs if this one does not fit.
        fastest: Whether to search recomputation, microbatches, `overlap` and, unless a mesh or layouts are given,
            the mesh. The report is that of the fastest job found that trains on the same batch.
        time_limit: The seconds that the search for the fastest job may take. The job as given is compiled in any case.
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
    remedy = _search_leaner(job, source, report, grade)
    return dataclasses.replace(report, remedies=(remedy, *report.remedies))


def compiled_job(job: Job, state: TrainState) -> Fit:
    """Compiles the step of `job` for its abstract `state`, and returns the report."""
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


def _state_of(job: Job, source: ModelSource) -> TrainState:
    return job.abstract_state(source, _mesh_of(job))


def _mesh_of(job: Job) -> AnyMesh:
    """Returns the job's mesh in abstract form, as absent GPUs have no host memory that a layout could name."""
    return absent_mesh(job.gpus, job.mesh_axes).abstract_mesh


def _notes(job: Job, architecture: Architecture, report: Fit) -> Iterator[str]:
    if job.packed:
        yield "A packed row is priced as one document. Shorter documents take less time in attention."
    has_experts = any(isinstance(layer.feed_forward, Routed) for layer in architecture.layers)
    if has_experts and "all-to-all" in report.bytes_sent:
        yield "Tokens reach their experts in one round here. An uneven load sends more, in the same memory."


def _search_leaner(job: Job, source: ModelSource, report: Fit, grade: Recompute) -> str:
    """Compiles ever leaner jobs until one fits, and returns a sentence that says which, or that none does."""
    changes: _Changes = {}
    _, gpu = parse_gpus(job.gpus)
    compiles = 0
    for change in _leaner(job, source, grade):
        is_new = any(changes.get(name, getattr(job, name)) != value for name, value in change.items())
        if not is_new:
            continue
        try:
            leaner = dataclasses.replace(job, **(changes | change))
            state = _state_of(leaner, source)
        except ShardaxError:  # the layouts may not cover adapters, or the groups not divide a weight
            continue
        changes |= change
        if _least_bytes(leaner, state) > gpu.usable_bytes:
            continue
        report = compiled_job(leaner, state)
        if report.fits:
            return _found(_as_arguments(changes), report)
        compiles += 1
        if compiles == _MAX_LEANER_COMPILES:
            break

    tokens = _shorter_row(job.tokens, report, gpu.usable_bytes)
    if tokens is not None:
        changes["tokens"] = tokens
        shorter = dataclasses.replace(job, **changes)
        report = compiled_job(shorter, _state_of(shorter, source))
        if report.fits:
            return _found(_as_arguments(changes), report)
    if changes:
        return f"No leaner job was found to fit these GPUs, even with {_as_arguments(changes)}."
    return "No leaner job was found to fit these GPUs."


def _shorter_row(tokens: int, report: Fit, usable_bytes: int) -> int | None:
    """Returns a length of row that may fit, given the `report` for `tokens`, or None if it would be too short."""
    free_bytes = usable_bytes - report.state_bytes - report.gradient_bytes
    # Temporaries grow no faster than the tokens, so no longer row can fit.
    longest = free_bytes / max(report.temporary_bytes, 1) * tokens
    if longest < 2 * _SHORTEST_ROW:
        return None
    with_margin = int(0.75 * longest)
    return 2 ** (with_margin.bit_length() - 1)


def _as_arguments(changes: _Changes) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in changes.items())


def _found(changes: str, report: Fit) -> str:
    """Returns the sentence that offers a leaner job which fits."""
    host = f", and {in_gib(report.host_bytes)} on the host" if report.host_bytes else ""
    variables = " and ".join(f"{name}={value}" for name, value in report.environment.items())
    needs = f" It needs {variables}." if variables else ""
    return f"With {changes}: {in_gib(report.bytes_per_device)}{host}, compiled.{needs}"


def _leaner(job: Job, source: ModelSource, grade: Recompute) -> Iterator[_Changes]:
    """Yields changes that each save memory on top of those before, starting with recomputation by `grade`.

    The changes that leave the result of training as it is come first.
    """
    if grade != "full":
        yield {"recompute": grade}
    fewer_activations: _Changes = {}
    if job.recompute not in ("full", "offload"):
        fewer_activations["recompute"] = "full"
    if job.microbatches < job.rows:
        fewer_activations["microbatches"] = job.rows
    if fewer_activations:
        yield fewer_activations
    parts = _parts_of_a_long_row(job)
    if parts > 1:
        yield {"split_rows": parts, "rows": job.rows * parts, "microbatches": job.rows * parts}
    if job.recompute != "offload":
        yield {"recompute": "offload"}
    if job.offload is None:
        yield {"offload": "optimizer" if job.lora is None else "weights"}
    if job.lora is None:
        yield {"lora": 16, "offload": None, "recompute": "full"}
    if job.quantize is None and not isinstance(source, Checkpoint):
        yield {"quantize": Affine(4, 64)}
    if job.lora is None:  # the change to adapters has undone the offloading
        yield {"recompute": "offload"}


def _parts_of_a_long_row(job: Job) -> int:
    """Returns over how many GPUs to split rows that are whole on the default mesh."""
    if job.mesh is not None or job.layouts is not None or job.split_rows > 1:
        return 1
    count, _ = parse_gpus(job.gpus)
    most = job.tokens // (4 * MIN_TOKENS_PER_GPU)
    return max((parts for parts in divisors(count) if parts <= most), default=1)


def _least_bytes(job: Job, state: TrainState) -> int:
    """Returns a lower bound on a GPU's memory without compiling: the state, and the layers' bfloat16 inputs."""
    nbytes = device_state_bytes(state)
    if job.recompute != "offload":
        architecture = state["model"].architecture
        tokens = job.tokens * job.rows // (job.microbatches * job.row_parts)
        nbytes += 2 * len(architecture.layers) * architecture.hidden * tokens
    return nbytes
