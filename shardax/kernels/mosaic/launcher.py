"""Launching the PTX kernels on arrays, on the GPU or in the emulator."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.kernels.expert_tiles import only_routed
from shardax.kernels.mosaic.hopper import hopper_kernel, staged_shape, staging_kernel
from shardax.kernels.mosaic.mma import mma_kernel
from shardax.kernels.mosaic.stages import reads_scale_bytes
from shardax.kernels.mosaic.thread_blocks import Operands
from shardax.kernels.problems import Choice
from shardax.kernels.ptx.builder import Kernel
from shardax.kernels.rounding import ceil_div
from shardax.kernels.varying import varying_axes, varying_over
from shardax.quant.local_weight import LocalWeight
from shardax.quant.values import multipliers

_FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)


def launch(
    choice: Choice,
    x: jax.Array,
    weights: Sequence[LocalWeight],
    bounds: jax.Array | None,
    *,
    dtype: DTypeLike,
) -> list[jax.Array]:
    """Returns `x` `[rows, in]` times each of `weights` by the chosen kernel, or with `bounds` the grouped products."""
    assert choice.tiles is not None
    if bounds is None:  # the kernels see a single matrix as one expert
        weights = [_readable(weight.map(lambda part: part[None])) for weight in weights]
    else:
        weights = [_readable(weight) for weight in weights]
    if choice.kernel == "hopper":
        ys = [_on_hopper(choice, x, weight, bounds, dtype) for weight in weights]
    else:
        results = [jax.ShapeDtypeStruct((len(x), weight.outputs), dtype) for weight in weights]
        kernel = mma_kernel(choice.kernel, Operands(x, weights, bounds, results), choice.tiles)
        ys = _run(choice, kernel, (x, weights, bounds), results)
    return ys if bounds is None else [only_routed(y, bounds) for y in ys]


def _readable(weight: LocalWeight) -> LocalWeight:
    """Returns `weight`, with float32 in place of any scales or offsets that the kernels cannot decode."""
    format = weight.format
    scales = weight.scales
    offsets = weight.offsets
    if offsets is not None and offsets.dtype not in (*_FLOATS, jnp.uint8):
        offsets = offsets.astype(jnp.float32)
    if scales.dtype not in _FLOATS and not reads_scale_bytes(format):
        scales = multipliers(scales, format)
    return LocalWeight(weight.words, scales, offsets, format)


def _on_hopper(
    choice: Choice, x: jax.Array, weight: LocalWeight, bounds: jax.Array | None, dtype: DTypeLike
) -> jax.Array:
    """Lays out `x` in stages, runs the hopper kernel, and adds up the results of its splits."""
    assert choice.tiles is not None
    splits = min(choice.tiles.splits, ceil_div(weight.inputs, choice.tiles.inputs))  # each has a step to do
    tiles = dataclasses.replace(choice.tiles, splits=splits)
    staged_like = jax.ShapeDtypeStruct(staged_shape(x, bounds, tiles), x.dtype)
    staging = staging_kernel(x, bounds, weight.format.bits, tiles)
    (staged,) = _run(choice, staging, (x, bounds), [staged_like])
    partial_dtype = dtype if splits == 1 else jnp.float32
    result = jax.ShapeDtypeStruct((splits, len(x), weight.outputs), partial_dtype)
    kernel = hopper_kernel(Operands(staged, [weight], bounds, [result]), tiles)
    (y,) = _run(choice, kernel, (staged, weight, bounds), [result])
    return y[0] if splits == 1 else y.sum(0).astype(dtype)


def _run(
    choice: Choice, kernel: Kernel, operands: Tree, results: list[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    return run_kernel(kernel, operands, results, interpret=choice.implementation == "interpret")


def run_kernel(
    kernel: Kernel, operands: Tree, results: list[jax.ShapeDtypeStruct], *, interpret: bool
) -> list[jax.Array]:
    """Returns what `kernel` writes, in arrays like `results`. Its arguments are the leaves of `operands`."""
    arrays = jax.tree.leaves(operands)
    assert all(array.dtype.itemsize <= 4 for array in arrays), "a kernel would read half of each number"
    if interpret:
        from shardax.kernels.ptx.emulator import emulate

        run = functools.partial(emulate, kernel, results)
        ys = jax.pure_callback(run, results, *arrays, vmap_method="sequential")
    else:
        from shardax.kernels.mosaic.pallas_launch import on_gpu  # Pallas takes a second to import

        ys = on_gpu(kernel, arrays, results)
    return varying_over(varying_axes(arrays), list(ys))
