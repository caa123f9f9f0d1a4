"""What all flash kernels share: the gradient, sinks, and running on each device's rows and heads.

A kernel is two plain functions, and JAX differentiates nothing within them. So between the passes only the
operands, the output and the log-sum-exp are kept, whatever the mesh and the recomputation policy. A sink is
one more term of the log-sum-exp, and given that and the final output, the backward kernel need not know of it.
"""

import functools
import math
from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp

from shardax.kernels.attention.blockwise import portable_attention
from shardax.kernels.attention.visibility import AttentionInputs, apply_sinks
from shardax.kernels.kept import attention_result
from shardax.kernels.platforms import on_platform
from shardax.kernels.varying import mesh_of, without_varying_check
from shardax.layouts.placement import splits_of

_BATCH_AXIS = 0
_HEAD_AXIS = 2

Result = TypeVar("Result")
Gradients = tuple[jax.Array, jax.Array, jax.Array]
"""The gradients of the query, the key and the value."""
_Residuals = tuple[AttentionInputs, jax.Array | None, jax.Array, jax.Array]


class FlashKernel(Protocol):
    """Attention on one device. It is hashable."""

    @property
    def platform(self) -> str:
        """Where it runs, as `lax.platform_dependent` names that."""

    @property
    def scale(self) -> float: ...

    @property
    def window(self) -> int | None: ...

    def forward(self, operands: AttentionInputs) -> tuple[jax.Array, jax.Array]:
        """Returns the output and the float32 log-sum-exp `[batch, time, heads]`."""

    def backward(
        self, operands: AttentionInputs, output: jax.Array, log_sum: jax.Array, gradient: jax.Array
    ) -> Gradients:
        """Returns the gradients, given the results of a softmax that may have had further terms."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def flash_attention(kernel: FlashKernel, operands: AttentionInputs, sinks: jax.Array | None) -> jax.Array:
    """Attends by `kernel`, or by the blockwise form if the program is lowered for another platform."""
    return _forward(kernel, operands, sinks)[0]


def _forward(
    kernel: FlashKernel, operands: AttentionInputs, sinks: jax.Array | None
) -> tuple[jax.Array, _Residuals]:
    by_kernel = functools.partial(on_each_device, kernel.forward)
    output, log_sum = on_platform(kernel.platform, by_kernel, functools.partial(_portable, kernel), operands)
    if sinks is not None:
        output = apply_sinks(output, log_sum, sinks)
        log_sum = jnp.logaddexp(log_sum, sinks.astype(jnp.float32)[None, None])
    output = attention_result(output)
    return output, (operands, sinks, output, attention_result(log_sum))


def _backward(
    kernel: FlashKernel, residuals: _Residuals, gradient: jax.Array
) -> tuple[AttentionInputs, jax.Array | None]:
    operands, sinks, output, log_sum = residuals

    def elsewhere(
        operands: AttentionInputs, output: jax.Array, log_sum: jax.Array, gradient: jax.Array
    ) -> Gradients:
        def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            output, log_sum = _portable(kernel, AttentionInputs(query, key, value, operands.first))
            return apply_sinks(output, log_sum, sinks)

        _, pull_back = jax.vjp(attend, operands.query, operands.key, operands.value)
        return pull_back(gradient)

    by_kernel = functools.partial(on_each_device, kernel.backward)
    d_query, d_key, d_value = on_platform(
        kernel.platform, by_kernel, elsewhere, operands, output, log_sum, gradient
    )
    d_operands = AttentionInputs(d_query, d_key, d_value, None)
    if sinks is None:
        return d_operands, None
    share = jnp.exp(sinks.astype(jnp.float32)[None, None] - log_sum)
    along_output = (gradient.astype(jnp.float32) * output.astype(jnp.float32)).sum(-1)
    return d_operands, -(share * along_output).sum((0, 1)).astype(sinks.dtype)


flash_attention.defvjp(_forward, _backward)


def _portable(kernel: FlashKernel, operands: AttentionInputs) -> tuple[jax.Array, jax.Array]:
    return portable_attention(operands, scale=kernel.scale, window=kernel.window, on_cpu=True)


def on_each_device(function: Callable[..., Result], operands: AttentionInputs, *others: jax.Array) -> Result:
    """Runs a kernel, which the compiler cannot split, on each device's share of the rows and heads.

    `others` and the results are `[batch, time, heads, ...]`. No tracer shows how Auto axes split them. Those
    left within a `shard_map` are tensor parallel, so they take heads first, and any others take rows first.
    """
    mesh = mesh_of(operands)
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    if not free:
        return without_varying_check(function)(operands, *others)
    row_axes, _, head_axes, _ = splits_of(jax.typeof(operands.query).sharding.spec, 4)
    mesh_axes = {_BATCH_AXIS: row_axes, _HEAD_AXIS: head_axes}
    preference = (_HEAD_AXIS, _BATCH_AXIS) if mesh.manual_axes else (_BATCH_AXIS, _HEAD_AXIS)
    for name in mesh.auto_axes:
        for axis in preference:
            names = (*mesh_axes[axis], name)
            ways = math.prod(mesh.shape[each] for each in names)
            if operands.key.shape[axis] % ways == 0:
                mesh_axes[axis] = names
                break
    heads = jax.P(mesh_axes[_BATCH_AXIS], None, mesh_axes[_HEAD_AXIS])
    rows = jax.P(mesh_axes[_BATCH_AXIS])
    specs = AttentionInputs(heads, heads, heads, rows), *[heads] * len(others)  # type: ignore[arg-type]
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=heads, axis_names=frozenset(free), check_vma=False
    )
    return without_varying_check(mapped)(operands, *others)
