"""`fit_step`: any jitted step, compiled for GPUs that are not here."""

import dataclasses
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from shardax.errors import BackendError, ConfigError
from shardax.kernels.attention import stand_in
from shardax.layouts.host_memory import HOST
from shardax.layouts.kinds import InMemory
from shardax.layouts.targets import Target, current_layout, lies_on_host, targets_of
from shardax.layouts.trees import Leaf, flatten
from shardax.sizing.gpus import GPUS, IN_A_HOST, absent_mesh, cuda_compiler, parse_gpus
from shardax.sizing.hlo import HloModule, parse_module
from shardax.sizing.report import HOST_POOL_VARIABLE, OLD_POOL_VARIABLE, POOL_VARIABLE, Fit, in_gib
from shardax.sizing.state_bytes import KINDS, state_bytes
from shardax.sizing.timeline import time_of
from shardax.sizing.traffic import traffic_of
from shardax.sizing.xla_log import without_memory_complaints
from shardax.training.optimizers import wrap_optimizers

_MOST_DOUBLINGS = 6
_REPEATED = re.compile(r"\.remat\d*\b")  # how XLA names what it runs again to save memory


def overlap_options() -> dict[str, Any]:
    """Returns the XLA options that move a layer's collectives beside its neighbour's products on a GPU.

    step = jax.jit(step, compiler_options=sx.sizing.overlap_options())
    """
    options: dict[str, Any] = {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_enable_while_loop_double_buffering": True,
        "xla_gpu_experimental_parallel_collective_overlap_limit": 2,
        # By default the scheduler gives up overlap once a step needs three quarters of the GPU's memory.
        "xla_gpu_memory_limit_slop_factor": 125,
        # XLA overestimates a loop's memory, and would compute again what `recompute` was asked to keep.
        "xla_disable_hlo_passes": "rematerialization",
    }
    kinds = ("all_gather", "reduce_scatter")
    if jax.__version_info__ < (0, 12):
        return options | {f"xla_gpu_enable_pipelined_{kind}": True for kind in kinds}
    return options | {f"xla_gpu_pipeline_{kind}": "COLLECTIVE_PIPELINING_MODE_ON" for kind in kinds}


def fit_step(
    step: Any,
    *arguments: Any,
    gpus: str,
    compiler_options: Mapping[str, Any] | None = None,
    tokens: int | None = None,
    flops_per_token: float | None = None,
) -> Fit:
    """Compiles `step(*arguments)` for absent GPUs, and reports what each of them needs and how long it takes.

        print(sx.sizing.fit_step(step, model, optimizer, batch, gpus="8xH100"))

    Args:
        step: A function under `jax.jit` or `nnx.jit`. If it names a mesh, that must be an `absent_mesh`.
        arguments: Trees of shapes or arrays, in their layouts on any mesh of that many devices, such as
            an `AbstractMesh`. What has no layout is whole on each GPU.
        gpus: As for `absent_mesh`.
        compiler_options: XLA's flags, as `jax.jit` takes them.
        tokens: In a step, on all GPUs together. With it the report has tokens a second.
        flops_per_token: The model's, without recomputation. With it and `tokens`, the share of peak counts only these.
    """
    for name, count in {"tokens": tokens, "flops_per_token": flops_per_token}.items():
        if count is not None and not (isinstance(count, numbers.Real) and 0 < count < math.inf):
            raise ConfigError(f"{name} must be None or a positive number, but is {count!r}.")
    if not callable(getattr(step, "lower", None)):
        raise ConfigError(
            f"fit_step takes a jitted function, but got {step!r}. Wrap it in jax.jit, with the "
            "donate_argnums of the real run."
        )
    mesh, arguments = _on_absent_gpus(arguments, gpus)
    with cuda_compiler(), jax.set_mesh(mesh), jax.default_device(mesh.devices.flat[0]):
        with stand_in.standing_in(True):
            lowered = step.lower(*arguments)
        try:
            with without_memory_complaints():
                compiled = lowered.compile(stand_in.COMPILER_OPTIONS | dict(compiler_options or {}))
        except jax.errors.JaxRuntimeError as error:
            raise BackendError(_refusal(error, gpus)) from error
    report = report_of(compiled, arguments, gpus)
    time = dataclasses.replace(report.time, tokens=tokens, flops_per_token=flops_per_token)
    return dataclasses.replace(report, time=time)


def _refusal(error: Exception, gpus: str) -> str:
    if "RESOURCE_EXHAUSTED" not in str(error):
        return f"XLA cannot compile the step for absent {gpus}: {str(error)[:600]}"
    return (
        f"The step needs more memory than {gpus} have, and XLA gave up compiling it. Try fewer or shorter rows, "
        f"or more GPUs. XLA says: {str(error)[:300]}"
    )


def report_of(compiled: Any, arguments: Any, gpus: str) -> Fit:
    """Returns what the compiler says of a step."""
    (count, gpu) = parse_gpus(gpus)
    memory = compiled.memory_analysis()
    module = parse_module(compiled.as_text())
    traffic = traffic_of(module, count)
    held = dict(zip(KINDS, state_bytes(arguments).max(axis=0).tolist(), strict=True))
    gradients = min(held["gradients"], memory.temp_size_in_bytes)
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    fresh_on_host = memory.host_output_size_in_bytes - memory.host_alias_size_in_bytes
    report = Fit(
        gpus=f"{count}x{gpu.name}",
        usable_bytes=gpu.usable_bytes,
        state_bytes=memory.argument_size_in_bytes + fresh,
        gradient_bytes=gradients,
        temporary_bytes=memory.temp_size_in_bytes - gradients,
        host_bytes=memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes + fresh_on_host,
        bytes_sent=traffic.sent,
        bytes_overlapped=traffic.overlapped,
        open_loops=traffic.open_loops,
        time=time_of(module, count, gpu),
    )
    remedies = () if report.fits else tuple(_estimated_remedies(report, arguments, fresh))
    notes = (*_notes(report), *_notes_on_repeats(report, module))
    return dataclasses.replace(report, notes=notes, remedies=remedies)


def _on_absent_gpus(arguments: Any, gpus: str) -> tuple[Mesh, Any]:
    leaves, rebuild = flatten(arguments)
    layouts = {current_layout(leaf.value) for leaf in leaves}
    meshes = {getattr(sharding, "mesh", None) for _, sharding in layouts}
    # What lies on one device is whole on each GPU. For one GPU, a layout still needs the axes that it names.
    named = {mesh for mesh in meshes if mesh and mesh.size > 1}
    if not named and parse_gpus(gpus)[0] == 1:
        named = {getattr(sharding, "mesh", None) for flat, sharding in layouts if flat or _is_split(sharding)}
    forms = {(tuple(mesh.shape.items()), mesh.axis_types) for mesh in named if mesh}
    if len(forms) > 1:
        shapes = [dict(shape) for shape, _ in forms]
        raise ConfigError(f"The arguments lie on several meshes, {shapes}. Shard them all on one.")
    shape, types = forms.pop() if forms else (None, None)
    mesh = absent_mesh(gpus, dict(shape) if shape else None, types)
    arrays = [leaf for leaf in leaves if hasattr(leaf.value, "dtype")]
    placed = map(_shapes_in, targets_of(arrays, InMemory("device"), mesh), arrays)
    moved = rebuild([next(placed) if hasattr(leaf.value, "dtype") else leaf.value for leaf in leaves])
    return mesh, wrap_optimizers(moved)


def _is_split(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and any(sharding.spec)


def _shapes_in(target: Target, leaf: Leaf) -> Any:
    on_host = lies_on_host(leaf.value)

    def as_jit_takes(shape: Any) -> jax.ShapeDtypeStruct:
        where = shape.sharding
        if on_host:  # JAX drops host memory from a sharding on absent devices, but not on their abstract mesh
            where = NamedSharding(where.mesh.abstract_mesh, where.spec, memory_kind=HOST)
        dtype = jax.dtypes.canonicalize_dtype(shape.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(shape.shape, dtype, sharding=where)

    return jax.tree.map(as_jit_takes, target.abstract())


def _notes(report: Fit) -> Iterator[str]:
    yield (
        "Compiled and estimated, not run. On a real GPU, XLA also tunes its matrix products, which changes their "
        "workspace."
    )
    variables = report.environment if report.fits else {}
    if share := variables.get(POOL_VARIABLE):
        yield (
            f"Set {POOL_VARIABLE}={share}, in place of any {OLD_POOL_VARIABLE}: by default JAX reserves 75% of "
            "a GPU's memory."
        )
    if limit := variables.get(HOST_POOL_VARIABLE):
        yield f"Set {HOST_POOL_VARIABLE}={limit}: by default XLA pins at most 64 GiB of host memory for a GPU."
    if report.host_bytes:
        together = min(parse_gpus(report.gpus)[0], IN_A_HOST)
        yield f"A host with {together} GPU(s) must be able to pin at least {in_gib(together * report.host_bytes)}."
    if report.open_loops:
        yield f"{report.open_loops} loop(s) of unknown length wait for the host in each round."
    if report.time.uncounted_loops:
        yield f"Only one round is counted of {report.time.uncounted_loops} loop(s) whose length depends on data."
    if report.time.opaque_calls:
        yield f"{report.time.opaque_calls} custom kernel(s) are priced by their bytes alone, so they may take longer."


def _notes_on_repeats(report: Fit, module: HloModule) -> Iterator[str]:
    kernels = (each for each in module.instructions() if each.opcode.startswith(("fusion", "all-", "custom")))
    if repeated := sum(bool(_REPEATED.search(kernel.name)) for kernel in kernels):
        outcome = "The time includes them." if report.fits else "That was not enough."
        yield (
            f"The step is near or past the GPU's memory, so XLA runs {repeated:,} of its operations a second "
            f'time to save some. {outcome} A real run may log this as "Can\'t reduce memory use".'
        )


def _estimated_remedies(report: Fit, arguments: Any, fresh: int) -> Iterator[str]:
    """Yields those that need no other step. The temporaries are taken to stay as they are."""
    (count, gpu) = parse_gpus(report.gpus)
    needed = report.bytes_per_device
    if needed - fresh <= report.usable_bytes:
        yield f"Donating the arguments that the step replaces: about {in_gib(needed - fresh)}, estimated."
    flat = [leaf.value for leaf in flatten(arguments)[0] if current_layout(leaf.value)[0]]
    held = int(state_bytes(flat)[:, :-1].sum(axis=1).max())
    shrinking = held + report.gradient_bytes if held else 0
    for factor in (2 << doubling for doubling in range(_MOST_DOUBLINGS)):
        if (spread := needed - shrinking + shrinking // factor) <= report.usable_bytes:
            yield f"{count * factor}x{gpu.name}, with the same rows on each: about {in_gib(spread)}, estimated."
            break
    if larger := next((each for each in GPUS if each.usable_bytes >= needed), None):
        yield f"{count}x{larger.name}: about {in_gib(needed)} of {in_gib(larger.usable_bytes)}, estimated."
