"""Low-rank adapters over linear and expert layers, dense or packed, in any layout."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from shardax.errors import ConfigError, raise_all
from shardax.kernels.grouped import grouped_matmul
from shardax.kernels.matmul import matmul
from shardax.layouts.flat_array import buffer_of
from shardax.layouts.matching import Globs
from shardax.layouts.placement import Placement, Splits, spec_of
from shardax.layouts.sharding import gathered, place
from shardax.layouts.targets import current_layout, parts_of, target_of
from shardax.layouts.trees import Leaf, dotted, flatten
from shardax.nn.binding import adopt
from shardax.nn.experts import Experts
from shardax.quant.dequantizing import dequantize
from shardax.quant.packed import PackedArray

Model = TypeVar("Model")


class LoRA(nnx.Module):
    """What a layer's `lora` attribute holds: it adds `scale * x @ a @ b` to the layer's output.

    `a` `[..., in, rank]` and `b` `[..., rank, out]` are `nnx.LoRAParam`s.
    """

    def __init__(self, a: Any, b: Any, scale: float, axes: tuple[Any, ...]) -> None:
        self.scale = scale
        self.a = nnx.LoRAParam(a, axes=(*axes[:-1], None))
        self.b = nnx.LoRAParam(b, axes=(*axes[:-2], None, axes[-1]))

    def __call__(self, inputs: jax.Array, group_sizes: jax.Array | None = None) -> jax.Array:
        """The correction `[..., out]` for `inputs` `[..., in]`. Experts also take `group_sizes`."""
        a, b = self.a.get_value(), self.b.get_value()
        multiply = (
            matmul if group_sizes is None else functools.partial(grouped_matmul, group_sizes=group_sizes)
        )
        return multiply(self.scale * multiply(jnp.asarray(inputs, a.dtype), a), b)


def add_lora(
    model: Model,
    targets: str | Sequence[str],
    *,
    rank: int,
    alpha: float | None = None,
    dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs,
) -> Model:
    """A new model with an adapter on each linear or expert layer that `targets` match. It shares the weights.

        model = sx.nn.add_lora(model, ["*.q_proj", "*.v_proj"], rank=8, rngs=nnx.Rngs(0))
        loss, grads = sx.value_and_grad(loss_fn, wrt=nnx.LoRAParam)(model, batch)

    The adapters start at zero and take the layout of their layer's kernel.

    Args:
        model: An NNX module.
        targets: Globs over the dotted paths of layers.
        rank: The inner size of each adapter.
        alpha: The correction is scaled by `alpha / rank`. None is `rank`.
        dtype: Of the adapters' weights.
        rngs: Gives the `a` matrices their values, from its `params` stream.
    """
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 1:
        raise ConfigError(f"A LoRA rank must be an integer of at least 1, but is {rank!r}.")
    if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
        raise ConfigError(f"LoRA's alpha must be a positive number, but is {alpha!r}.")
    globs = [targets] if isinstance(targets, str) else list(targets)
    layers = dict(adaptable_layers(model))
    matches = {glob: [path for path in layers if Globs({glob: True}).get([path])] for glob in globs}
    unmatched = [glob for glob in globs if not matches[glob]] if globs else [globs]
    known = f"such as {list(layers)[-1]!r}" if layers else "of which the model has none"
    raise_all(
        [
            ConfigError(f"The target {glob!r} matches no linear or expert layer, {known}.")
            for glob in unmatched
        ]
    )

    adapters = {}
    for path in sorted(set().union(*matches.values())):
        *leading, inputs, outputs = _leaf(layers[path].kernel).shape
        bound = inputs**-0.5  # as PEFT starts it
        a = jax.random.uniform(rngs.params(), (*leading, inputs, rank), dtype, -bound, bound)
        adapters[path] = a, jnp.zeros((*leading, rank, outputs), dtype), float(alpha or rank) / rank
    return with_adapters(model, adapters)


def merge_lora(model: Model) -> Model:
    """A new model with each adapter added into its layer's kernel, which keeps its layout and dtype.

    A packed kernel comes out dense, as packing it again would round the adapter away. `sx.quantize` can.
    """
    merged = _copy(model)
    layers = dict(adaptable_layers(merged))
    adapted = {path: layer for path, layer in layers.items() if hasattr(layer, "lora")}
    if not adapted:
        raise ConfigError("The model has no adapter to merge. Add or load one first.")
    for layer in adapted.values():
        kernel = _leaf(layer.kernel)
        a, b = (gathered(_leaf(matrix).value) for matrix in (layer.lora.a, layer.lora.b))
        dense = _merged(gathered(kernel.value), a, b, layer.lora.scale)
        # A new Variable, so that a layer that shared the kernel but not the adapter keeps the old values.
        layer.kernel = _laid_out(nnx.Param(dense, axes=kernel.axes), kernel, _splits(kernel))
        delattr(layer, "lora")
    return merged


def adaptable_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Each linear and expert layer with its dotted path."""
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Linear | Experts):
            yield dotted(path), node


def with_adapters(model: Model, adapters: dict[str, tuple[Any, Any, float]]) -> Model:
    """A new model with `{layer path: (a, b, scale)}`, each laid out as its layer's kernel is."""
    adapted = _copy(model)
    layers = dict(adaptable_layers(adapted))
    if taken := [path for path in adapters if hasattr(layers[path], "lora")]:
        raise ConfigError(f"{taken[0]} has an adapter already. Merge it first, or start from the base model.")
    for path, (a, b, scale) in adapters.items():
        kernel = _leaf(layers[path].kernel)
        lora = LoRA(jnp.asarray(a), jnp.asarray(b), scale, kernel.axes or (None, None))
        *leading, inputs, outputs = _splits(kernel)
        lora.a = _laid_out(lora.a, kernel, (*leading, inputs, ()))
        lora.b = _laid_out(lora.b, kernel, (*leading, (), outputs))
        adopt(layers[path])
        layers[path].lora = nnx.data(lora)
    return adapted


@jax.jit
def _merged(kernel: jax.Array | PackedArray, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    dense = dequantize(kernel, jnp.float32) if isinstance(kernel, PackedArray) else kernel.astype(jnp.float32)
    update = jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)
    return (dense + scale * update).astype(kernel.dtype)


def _copy(model: Model) -> Model:
    leaves, rebuild = flatten(model)
    return rebuild([leaf.value for leaf in leaves])


def _leaf(variable: nnx.Variable) -> Leaf:
    return flatten(variable)[0][0]


def _splits(kernel: Leaf) -> Splits:
    return Placement(kernel.shape, current_layout(kernel.value)[1]).splits


def _laid_out(variable: Any, kernel: Leaf, splits: Splits) -> Any:
    """`variable` on the mesh of `kernel`, split by `splits`, flat if that is, and abstract if that is."""
    (leaf,), rebuild = flatten(variable)
    flat, sharding = current_layout(kernel.value)
    value = leaf.value
    if any(isinstance(buffer_of(part), jax.ShapeDtypeStruct) for part in parts_of(kernel.value).values()):
        value = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if not isinstance(sharding, NamedSharding):
        return rebuild([value])
    layout = spec_of(splits) if flat is None else dataclasses.replace(flat, within=spec_of(splits))
    return rebuild([place(value, target_of(leaf, layout, sharding.mesh))])
