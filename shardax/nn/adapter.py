"""The low-rank adapter that a linear, embedding or expert layer may hold."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.kernels.grouped import grouped_matmul
from shardax.kernels.matmul import matmul, matmul_transposed
from shardax.parallel.token_ids import DropsByToken

LORA_SCALE = "lora_scale"
"""The metadata key under which `b` carries its adapter's scale, for a checkpoint of the state alone."""

EXTRAS = "lora_extras"
"""The attribute under which a model keeps what its loaded adapter holds beside its layers' matrices."""

MERGED_EXTRAS = "merged_lora_extras"
"""The attribute with a tuple of the same, of the adapters that were merged into it."""


class LoRA(DropsByToken):
    """What a layer's `lora` attribute holds: it adds `scale * x @ a @ b` to the layer's output.

    `a` `[..., in, rank]` and `b` `[..., rank, out]` are `nnx.LoRAParam`s. An embedding's inputs are its tokens,
    and `attends` says whether its adapter applies to its use as a tied head too.
    """

    attends = True
    idle_dropout = 0.0  # the rate of an adapter that was loaded without `rngs`, for saving it again

    def __init__(
        self,
        a: Any,
        b: Any,
        scale: float,
        axes: tuple[Any, ...],
        dropout: nnx.Dropout | None = None,
        attends: bool = True,
    ) -> None:
        self.scale = scale
        if dropout is not None:
            self.dropout = dropout
        if not attends:
            self.attends = attends
        self.a = nnx.LoRAParam(a, axes=(*axes[:-1], None))
        self.b = nnx.LoRAParam(b, axes=(*axes[:-2], None, axes[-1]))
        self.b.set_metadata(LORA_SCALE, float(scale))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "scale" and isinstance(value, numbers.Real) and hasattr(self, "b"):
            self.b.set_metadata(LORA_SCALE, float(value))

    def __call__(self, inputs: jax.Array, group_sizes: jax.Array | None = None) -> jax.Array:
        """Returns the correction `[..., out]` for `inputs` `[..., in]`. Experts also take `group_sizes`."""
        a = self.a.get_value()
        b = self.b.get_value()
        multiply = (
            matmul if group_sizes is None else functools.partial(grouped_matmul, group_sizes=group_sizes)
        )
        inputs = jnp.asarray(inputs, a.dtype)
        return multiply(self.scale * multiply(self.dropped(inputs), a), b)

    def look_up(self, ids: jax.Array) -> jax.Array:
        """Returns the correction `[..., out]` of an embedding's rows `ids`."""
        return matmul(self.scale * jnp.take(self.a.get_value(), ids, axis=0), self.b.get_value())

    def attend(self, query: jax.Array) -> jax.Array:
        """Returns the correction `[..., in]` of the product of `query` `[..., out]` with each of those rows."""
        a = self.a.get_value()
        b = self.b.get_value()
        return matmul_transposed(self.scale * matmul_transposed(jnp.asarray(query, b.dtype), b), a)


def adapter_of(layer: Any) -> LoRA | None:
    """Returns the adapter that we gave `layer`. A `lora` of its own, as in `nnx.LoRALinear`, it applies itself."""
    adapter = getattr(layer, "lora", None)
    return adapter if isinstance(adapter, LoRA) else None
