"""`fit_step`: any jitted step, compiled for GPUs that are not here."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from shardax.aliases import Tree
from shardax.errors import BackendError, ConfigError
from shardax.kernels.attention import stand_in
from shardax.layouts.host_memory import HOST
from shardax.layouts.kinds import InMemory
from shardax.layouts.targets import Target, current_layout, lies_on_host, targets_of
from shardax.layouts.trees import Leaf, flatten
from shardax.sizing.gpus import GPUS, GPUS_PER_NODE, absent_mesh, cuda_compiler, parse_gpus
from shardax.sizing.hlo import HloModule, parse_module
from shardax.sizing.report import HOST_POOL_VARIABLE, OLD_POOL_VARIABLE, POOL_VARIABLE, Fit, in_gib
from shardax.sizing.state_bytes import KINDS, device_state_bytes, state_bytes
from shardax.sizing.timeline import time_of
from shardax.sizing.traffic import traffic_of
from shardax.sizing.xla_log import without_memory_complaints
from shardax.training.optimizers import wrap_optimizers

_MAX_DOUBLINGS = 6
_REPEATED = re.compile(r"\.remat\d*\b")  # how XLA names what it runs again to save memory


def overlap_options() -> dict[str, Any]:
    """Returns the XLA options with which a GPU runs one layer's collectives during another's matrix products.

    Example:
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
    step: Callable[..., Tree],
    *arguments: Tree,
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
        gpus: A count and a kind, such as "8xH100". `absent_mesh` lists the kinds.
        compiler_options: XLA's flags, as `jax.jit` takes them.
        tokens: The number of tokens in a step, on all GPUs together. With it, the report gives tokens a second.
        flops_per_token: The model's FLOPs for a token in both passes, without recomputation. With it and `tokens`,
            the share of peak counts only these FLOPs.
    """
    for name, count in {"tokens": tokens, "flops_per_token": flops_per_token}.items():
        if count is not None and not (isinstance(count, numbers.Real) and 0 < count < math.inf):
            raise ConfigError(f"{name} must be None or a positive number, but is {count!r}.")
    lower = getattr(step, "lower", None)
    if not callable(lower):
        raise ConfigError(
            f"fit_step takes a jitted function, but got {step!r}. Wrap it in jax.jit, with the "
            "donate_argnums of the real run."
        )
    mesh, arguments = _on_absent_gpus(arguments, gpus)
    with cuda_compiler(), jax.set_mesh(mesh), jax.default_device(mesh.devices.flat[0]):
        with stand_in.standing_in(True):
            lowered = lower(*arguments)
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


def report_of(compiled: jax.stages.Compiled, arguments: Tree, gpus: str) -> Fit:
    """Returns the report on a step that was compiled for these `arguments`."""
    count, gpu = parse_gpus(gpus)
    memory = compiled.memory_analysis()
    text = compiled.as_text()
    assert memory is not None and text is not None
    module = parse_module(text)
    traffic = traffic_of(module, count)
    # The compiler counts the gradients among the temporaries.
    gradient_shards = int(state_bytes(arguments)[:, KINDS.index("gradients")].max())
    gradients = min(gradient_shards, memory.temp_size_in_bytes)
    # The results that take no donated argument's place.
    undonated = memory.output_size_in_bytes - memory.alias_size_in_bytes
    undonated_on_host = memory.host_output_size_in_bytes - memory.host_alias_size_in_bytes
    report = Fit(
        gpus=f"{count}x{gpu.name}",
        usable_bytes=gpu.usable_bytes,
        state_bytes=memory.argument_size_in_bytes + undonated,
        gradient_bytes=gradients,
        temporary_bytes=memory.temp_size_in_bytes - gradients,
        host_bytes=memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes + undonated_on_host,
        bytes_sent=traffic.sent,
        bytes_overlapped=traffic.overlapped,
        open_loops=traffic.open_loops,
        time=time_of(module, count, gpu),
    )
    remedies = () if report.fits else tuple(_estimated_remedies(report, arguments, undonated))
    notes = (*_notes(report), *_notes_on_repeats(report, module))
    return dataclasses.replace(report, notes=notes, remedies=remedies)


def _on_absent_gpus(arguments: Tree, gpus: str) -> tuple[Mesh, Tree]:
    """Returns a mesh of absent GPUs like that of the `arguments`, and the arguments as shapes on it."""
    leaves, rebuild = flatten(arguments)
    count, _ = parse_gpus(gpus)
    axes, axis_types = _mesh_form(leaves, count)
    mesh = absent_mesh(gpus, axes, axis_types)
    arrays = [leaf for leaf in leaves if hasattr(leaf.value, "dtype")]
    targets = iter(targets_of(arrays, InMemory("device"), mesh))
    values = []
    for leaf in leaves:
        if hasattr(leaf.value, "dtype"):
            values.append(_shapes_in(next(targets), leaf))
        else:
            values.append(leaf.value)
    return mesh, wrap_optimizers(rebuild(values))


def _mesh_form(leaves: Sequence[Leaf], gpus: int) -> tuple[dict[str, int] | None, Sequence[AxisType] | None]:
    """Returns the axis sizes and types of the mesh that `leaves` are sharded on, or None twice without one."""
    large_meshes = set()
    meshes_with_used_axes = set()
    for flat, sharding in {current_layout(leaf.value) for leaf in leaves}:
        if not isinstance(sharding, NamedSharding):
            continue
        if sharding.mesh.size > 1:
            large_meshes.add(sharding.mesh)
        if flat or any(sharding.spec):
            meshes_with_used_axes.add(sharding.mesh)
    # What lies on one device is whole on each GPU. For one GPU, a layout still needs the axes that it names.
    meshes = large_meshes
    if not meshes and gpus == 1:
        meshes = meshes_with_used_axes

    forms = {(tuple(mesh.shape.items()), mesh.axis_types) for mesh in meshes}
    if not forms:
        return None, None
    if len(forms) > 1:
        shapes = [dict(shape) for shape, _ in forms]
        raise ConfigError(f"The arguments lie on several meshes, {shapes}. Shard them all on one.")
    shape, axis_types = forms.pop()
    return dict(shape) or None, axis_types


def _shapes_in(target: Target, leaf: Leaf) -> Tree:
    """Returns the shapes of `leaf` in the layout of `target`. What was in host memory stays there."""
    on_host = lies_on_host(leaf.value)

    def as_jit_takes(shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = shape.sharding
        if on_host:  # JAX drops host memory from a sharding on absent devices, but not on their abstract mesh
            sharding = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec, memory_kind=HOST)
        dtype = jax.dtypes.canonicalize_dtype(shape.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(shape.shape, dtype, sharding=sharding)

    return jax.tree.map(as_jit_takes, target.abstract())


def _notes(report: Fit) -> Iterator[str]:
    """Yields sentences on how a real run differs, and on what it needs."""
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
        count, _ = parse_gpus(report.gpus)
        together = min(count, GPUS_PER_NODE)
        yield f"A host with {together} GPU(s) must be able to pin at least {in_gib(together * report.host_bytes)}."
    if report.open_loops:
        yield f"{report.open_loops} loop(s) of unknown length wait for the host in each round."
    if report.time.uncounted_loops:
        yield f"Only one round is counted of {report.time.uncounted_loops} loop(s) whose length depends on data."
    if report.time.opaque_calls:
        yield f"{report.time.opaque_calls} custom kernel(s) are priced by their bytes alone, so they may take longer."


def _notes_on_repeats(report: Fit, module: HloModule) -> Iterator[str]:
    """Yields a note if XLA has rematerialized operations to save memory."""
    kernels = (each for each in module.instructions() if each.opcode.startswith(("fusion", "all-", "custom")))
    repeated = sum(1 for kernel in kernels if _REPEATED.search(kernel.name))
    if repeated:
        outcome = "The time includes them." if report.fits else "That was not enough."
        yield (
            f"The step is near or past the GPU's memory, so XLA runs {repeated:,} of its operations a second "
            f'time to save some. {outcome} A real run may log this as "Can\'t reduce memory use".'
        )


def _estimated_remedies(report: Fit, arguments: Tree, undonated: int) -> Iterator[str]:
    """Yields the ways to make the same step fit: donation, more GPUs and larger GPUs.

    They are not compiled, so the temporaries are assumed to stay as they are.
    """
    count, gpu = parse_gpus(report.gpus)
    needed = report.bytes_per_device
    if needed - undonated <= report.usable_bytes:
        yield f"Donating the arguments that the step replaces: about {in_gib(needed - undonated)}, estimated."

    sharded = _flat_shard_bytes(arguments)
    if sharded:
        sharded += report.gradient_bytes
    for doublings in range(1, _MAX_DOUBLINGS + 1):
        factor = 2**doublings
        on_more_gpus = needed - sharded + sharded // factor
        if on_more_gpus <= report.usable_bytes:
            yield f"{count * factor}x{gpu.name}, with the same rows on each: about {in_gib(on_more_gpus)}, estimated."
            break

    for larger in GPUS:
        if needed <= larger.usable_bytes:
            yield f"{count}x{larger.name}: about {in_gib(needed)} of {in_gib(larger.usable_bytes)}, estimated."
            break


def _flat_shard_bytes(arguments: Tree) -> int:
    """Returns the bytes of the flat shards on one GPU, which shrink as GPUs are added."""
    leaves, _ = flatten(arguments)
    flat_arrays = []
    for leaf in leaves:
        flat, _ = current_layout(leaf.value)
        if flat:
            flat_arrays.append(leaf.value)
    return device_state_bytes(flat_arrays)
