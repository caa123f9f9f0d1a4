"""The gradient of a packed weight's scales and offsets. Its codes are fixed."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.rounding import ceil_div
from shardax.kernels.xla.expert_loop import looped_outer_product
from shardax.quant.formats import WORD_BITS
from shardax.quant.local_weight import LocalWeight
from shardax.quant.values import values

_PANEL_VALUES = 1 << 25  # of the dense weight's gradient that are held at once


def scale_gradients(
    weight: LocalWeight,
    at_inputs: jax.Array,
    at_outputs: jax.Array,
    bounds: jax.Array | None,
    *,
    on_cpu: bool,
) -> LocalWeight:
    """Returns the gradient of each float part of `weight`, and None for the others.

    The dense weight's gradient is `at_inputs.T @ at_outputs`, over each expert's rows if there are `bounds`.
    It is made and summed into the groups a panel of columns at a time.
    """
    floats = {}
    for name, part in (("scales", weight.scales), ("offsets", weight.offsets)):
        if part is not None and jnp.issubdtype(part.dtype, jnp.floating):
            floats[name] = part
    words_per_column = weight.words.size // weight.outputs
    values_per_column = words_per_column * WORD_BITS // weight.format.bits
    width = min(weight.outputs, max(1, _PANEL_VALUES // values_per_column))

    def add_panel(index: jax.Array, gradients: dict[str, jax.Array]) -> dict[str, jax.Array]:
        start = jnp.minimum(index * width, weight.outputs - width)  # the last overlaps its neighbour
        panel = weight.columns(start, width)
        right = lax.dynamic_slice_in_dim(at_outputs, start, width, 1)
        if bounds is None:
            d_dense = jnp.dot(at_inputs.T, right, preferred_element_type=jnp.float32)
        else:
            d_dense = looped_outer_product(at_inputs, right, bounds, fixed_length=not on_cpu)
        parts = {name: getattr(panel, name) for name in floats}
        _, pull_back = jax.vjp(lambda parts: values(dataclasses.replace(panel, **parts)), parts)
        (d_parts,) = pull_back(d_dense.astype(jnp.float32))
        return {
            name: lax.dynamic_update_slice_in_dim(gradients[name], d_parts[name], start, -1)
            for name in floats
        }

    panels = ceil_div(weight.outputs, width)
    gradients = lax.fori_loop(0, panels, add_panel, jax.tree.map(jnp.zeros_like, floats))
    return LocalWeight(None, gradients.get("scales"), gradients.get("offsets"), weight.format)
