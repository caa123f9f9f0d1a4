"""The low-rank adapter that a linear or expert layer may hold."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.kernels.grouped import grouped_matmul
from shardax.kernels.matmul import matmul

LORA_SCALE = "lora_scale"
"""The metadata key under which `b` carries its adapter's scale, for a checkpoint of the state alone."""


class LoRA(nnx.Module):
    """What a layer's `lora` attribute holds: it adds `scale * x @ a @ b` to the layer's output.

    `a` `[..., in, rank]` and `b` `[..., rank, out]` are `nnx.LoRAParam`s.
    """

    def __init__(self, a: Any, b: Any, scale: float, axes: tuple[Any, ...]) -> None:
        self.scale = scale
        self.a = nnx.LoRAParam(a, axes=(*axes[:-1], None))
        self.b = nnx.LoRAParam(b, axes=(*axes[:-2], None, axes[-1]))
        self.b.set_metadata(LORA_SCALE, float(scale))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "scale" and isinstance(value, numbers.Real) and hasattr(self, "b"):
            self.b.set_metadata(LORA_SCALE, float(value))

    def __call__(self, inputs: jax.Array, group_sizes: jax.Array | None = None) -> jax.Array:
        """The correction `[..., out]` for `inputs` `[..., in]`. Experts also take `group_sizes`."""
        a, b = self.a.get_value(), self.b.get_value()
        multiply = (
            matmul if group_sizes is None else functools.partial(grouped_matmul, group_sizes=group_sizes)
        )
        return multiply(self.scale * multiply(jnp.asarray(inputs, a.dtype), a), b)


def adapter_of(layer: Any) -> LoRA | None:
    """The adapter that we gave `layer`. A `lora` of its own, as in `nnx.LoRALinear`, it applies itself."""
    adapter = getattr(layer, "lora", None)
    return adapter if isinstance(adapter, LoRA) else None
