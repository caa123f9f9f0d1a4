"""The low-rank adapter that a linear, embedding or expert layer may hold."""

import numbers

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.kernels.expert_tiles import expert_of_each_row, row_bounds
from shardax.kernels.grouped import grouped_matmul
from shardax.kernels.matmul import matmul, matmul_transposed
from shardax.layouts.features import AxisNames
from shardax.layouts.flat_array import LeafValue
from shardax.parallel.token_ids import DropsByToken
from shardax.quant.dense_values import dequantize
from shardax.quant.packed import PackedArray

Kernel = jax.Array | PackedArray

LORA_SCALE = "lora_scale"
"""The metadata key under which `b` carries its adapter's scale, for a checkpoint of the state alone."""

EXTRAS = "lora_extras"
"""The attribute under which a model keeps what its loaded adapter holds beside its layers' matrices."""

MERGED_EXTRAS = "merged_lora_extras"
"""The attribute with a tuple of such extras, one for each adapter that was merged into the model."""


class LoRA(DropsByToken):
    """What a layer's `lora` attribute holds: it adds `scale * x @ a @ b` to the layer's output.

    `a` `[..., in, rank]` and `b` `[..., rank, out]` are `nnx.LoRAParam`s. An embedding's inputs are its tokens,
    and `attends` says whether its adapter applies to its use as a tied head too.
    """

    attends = True
    idle_dropout = 0.0  # the rate of an adapter that was loaded without `rngs`, for saving it again

    def __init__(
        self,
        a: LeafValue,
        b: LeafValue,
        scale: float,
        axes: AxisNames,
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

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "scale" and isinstance(value, numbers.Real) and hasattr(self, "b"):
            self.b.set_metadata(LORA_SCALE, float(value))

    def __call__(self, inputs: jax.Array, group_sizes: jax.Array | None = None) -> jax.Array:
        """Returns the correction `[..., out]` for `inputs` `[..., in]`. Experts also take `group_sizes`."""
        return self._low_rank(self.dropped(jnp.asarray(inputs, self.a.get_value().dtype)), group_sizes)

    def correction(
        self,
        inputs: jax.Array,
        kernel: Kernel,
        product: jax.Array | None,
        group_sizes: jax.Array | None = None,
    ) -> jax.Array:
        """Returns what a linear layer adds to its outputs. `product` is `inputs @ kernel`, if the layer has that."""
        return self(inputs, group_sizes)

    def merged(self, kernel: Kernel) -> jax.Array:
        """Returns the dense float32 matrix that does what `kernel` does with this adapter."""
        return summed(kernel, self.a.get_value(), self.b.get_value(), self.scale)

    def _low_rank(self, inputs: jax.Array, group_sizes: jax.Array | None) -> jax.Array:
        inner = _product(inputs, self.a.get_value(), group_sizes)
        return _product(self.scale * inner, self.b.get_value(), group_sizes)

    def look_up(self, ids: jax.Array) -> jax.Array:
        """Returns the correction `[..., out]` of an embedding's rows `ids`."""
        return matmul(self.scale * jnp.take(self.a.get_value(), ids, axis=0), self.b.get_value())

    def attend(self, query: jax.Array) -> jax.Array:
        """Returns the correction `[..., in]` of the product of `query` `[..., out]` with each of those rows."""
        a = self.a.get_value()
        b = self.b.get_value()
        return matmul_transposed(self.scale * matmul_transposed(jnp.asarray(query, b.dtype), b), a)


class DoRA(LoRA):
    """An adapter that also trains the length of each column of the adapted kernel, as `magnitude` `[..., out]`.

    As in the paper and in PEFT, no gradient flows through the lengths that it divides by.
    """

    magnitude: nnx.LoRAParam

    def correction(
        self,
        inputs: jax.Array,
        kernel: Kernel,
        product: jax.Array | None,
        group_sizes: jax.Array | None = None,
    ) -> jax.Array:
        dropped = self.dropped(jnp.asarray(inputs, self.a.get_value().dtype))
        if product is None or self.is_dropping:
            product = _product(dropped.astype(kernel.dtype), kernel, group_sizes)
        gains = gains_of(super().merged(kernel), self.magnitude.get_value())
        if group_sizes is None:
            gains = jnp.expand_dims(gains, range(product.ndim - 1))
        else:
            bounds = row_bounds(jnp.asarray(group_sizes), len(product))
            gains = gains[expert_of_each_row(bounds, len(product))]
        return (gains - 1) * product + gains * self._low_rank(dropped, group_sizes)

    def merged(self, kernel: Kernel) -> jax.Array:
        return rescaled(super().merged(kernel), self.magnitude.get_value())


@jax.jit
def summed(kernel: Kernel, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    """Returns `kernel + scale * a @ b`, dense and in float32."""
    update = jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)
    return widened(kernel) + scale * update


def widened(kernel: Kernel) -> jax.Array:
    """Returns the kernel dense and in float32."""
    return dequantize(kernel, jnp.float32) if isinstance(kernel, PackedArray) else kernel.astype(jnp.float32)


def gains_of(matrix: jax.Array, magnitude: jax.Array) -> jax.Array:
    """Returns the factors that give the columns of `matrix` these lengths. A column of zeros stays as it is."""
    lengths = jnp.linalg.norm(jax.lax.stop_gradient(matrix), axis=-2)
    return jnp.where(lengths > 0, magnitude / jnp.where(lengths > 0, lengths, 1), 1)


def rescaled(matrix: jax.Array, magnitude: jax.Array) -> jax.Array:
    """Returns `matrix` with columns of these lengths."""
    return matrix * gains_of(matrix, magnitude)[..., None, :]


def _product(inputs: jax.Array, kernel: Kernel, group_sizes: jax.Array | None) -> jax.Array:
    return matmul(inputs, kernel) if group_sizes is None else grouped_matmul(inputs, kernel, group_sizes)


def adapter_of(layer: object) -> LoRA | None:
    """Returns the shardax adapter of `layer`, if it has one. An `nnx.LoRALinear` applies its own `lora` itself."""
    adapter = getattr(layer, "lora", None)
    return adapter if isinstance(adapter, LoRA) else None
