"""`fit`: the training step of a built-in decoder on absent GPUs, and the search for one that fits."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardax.errors import ShardaxError
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import AnyMesh
from shardax.models.architecture import Architecture
from shardax.models.layers.routed import Routed
from shardax.nn.selection import Formats
from shardax.parallel.recompute import Recompute
from shardax.quant.formats import Affine
from shardax.sizing.gpus import absent_mesh, parse_gpus
from shardax.sizing.jobs import Job, ModelSource, model_source
from shardax.sizing.model_flops import flops_per_token
from shardax.sizing.report import Fit, in_gib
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
    revision: str | None = None,
) -> Fit:
    """Compiles a built-in model's training step for absent GPUs, and reports what each of them needs.

        print(sx.sizing.fit("config.json", "8xH100", tokens=8192, rows=2))

    The step takes the mean of `model.log_probs`, computes in bfloat16 and donates its state.

    Args:
        source: A config as a dict or a file, a folder or a Hub name. No weight is read.
        gpus: As for `absent_mesh`.
        tokens: In each row.
        rows: For each GPU, or for each group of them that is tensor parallel.
        packed: Whether the rows have `segment_ids`.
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
        revision: The branch, tag or commit of a Hub name.
    """
    job = Job(
        gpus=gpus,
        tokens=tokens,
        rows=rows,
        packed=packed,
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
    source = model_source(source, revision, quantizes=quantize is not None)
    report = compiled_job(job, _state_of(job, source))
    if report.fits or not search:
        return report
    return dataclasses.replace(report, remedies=(_searched(job, source, report), *report.remedies))


def compiled_job(job: Job, state: dict[str, Any]) -> Fit:
    model = state["model"]
    batch = job.abstract_batch(model, _mesh_of(job))
    options = overlap_options() if job.overlap else None
    report = fit_step(
        job.step(),
        model,
        state["optimizer"],
        batch,
        gpus=job.gpus,
        compiler_options=options,
        tokens=math.prod(batch["tokens"].shape),
        flops_per_token=flops_per_token(model, job.tokens),
    )
    return dataclasses.replace(report, notes=(*report.notes, *_notes(job, model.architecture, report)))


def _state_of(job: Job, source: ModelSource) -> dict[str, Any]:
    return job.abstract_state(source, _mesh_of(job))


def _mesh_of(job: Job) -> AnyMesh:
    return absent_mesh(job.gpus, job.mesh).abstract_mesh  # on which a layout can name host memory


def _notes(job: Job, architecture: Architecture, report: Fit) -> Iterator[str]:
    yield f"The step needs {_settings(job)}."
    if job.packed:
        yield "A packed row is priced as one document. Shorter documents take less time in attention."
    has_experts = any(isinstance(layer.feed_forward, Routed) for layer in architecture.layers)
    if has_experts and "all-to-all" in report.bytes_sent:
        yield "Tokens reach their experts in one round here. An uneven load sends more, in the same memory."


def _settings(job: Job) -> str:
    """Returns what a user's own step must set to be the one that was compiled."""
    settings = ["its model and optimizer donated", "gather_dtype=jnp.bfloat16"]
    if job.microbatches > 1:
        settings.append(f"microbatches={job.microbatches}")
    if job.recompute != "full":
        settings.append(f"model.recompute = {job.recompute!r}")
    if job.offload is not None:
        settings.append(f'its {job.offload} in sx.InMemory("host")')
    if job.overlap:
        settings.append("compiler_options=sx.sizing.overlap_options()")
    return ", ".join(settings)


def _searched(job: Job, source: ModelSource, report: Fit) -> str:
    """The first of ever leaner jobs that fits. One whose state and layer inputs are too much is passed over."""
    changes: dict[str, Any] = {}
    usable, trials = parse_gpus(job.gpus)[1].usable_bytes, 0

    def described() -> str:
        return ", ".join(f"{name}={value!r}" for name, value in changes.items())

    for change in _leaner(job, source):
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


def _leaner(job: Job, source: ModelSource) -> Iterator[dict[str, Any]]:
    """Changes that add up. Those that leave the result as it is come first."""
    first: dict[str, Any] = {} if job.recompute in ("full", "offload") else {"recompute": "full"}
    if first := first | ({"microbatches": job.rows} if job.microbatches < job.rows else {}):
        yield first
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


def _least_bytes(job: Job, state: dict[str, Any]) -> int:
    architecture = state["model"].architecture
    inputs = 2 * len(architecture.layers) * architecture.hidden * job.tokens * job.rows // job.microbatches
    return int(state_bytes(state)[:, :-1].sum(axis=1).max()) + inputs * (job.recompute != "offload")
