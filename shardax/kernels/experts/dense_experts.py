"""One device's grouped product with dense experts on an accelerator, which has no loop in it.

Hopper       Pallas kernels, for bfloat16 and float16
other GPUs   one batched matmul of equal tiles of rows, each with a copy of its expert
TPU          XLA's own grouped matmul
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.expert_tiles import expert_of_each_row, only_routed, row_tiles
from shardax.kernels.problems import Device

_HOPPER_MULTIPLE = 64
_OLDEST_FOR_HOPPER = (0, 11, 2)


@dataclasses.dataclass(frozen=True)
class DenseExperts:
    """The product on a kind of device."""

    device: Device

    def __call__(self, x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
        """Rows `bounds[e]` to `bounds[e + 1]` of `x` times `w[e]`, in the dtype of `x`. Others give zeros."""
        if self.device.platform == "tpu":
            return ragged_product(x, w, bounds)
        if not self._suits_hopper(x, w):
            return batched_product(x, w, bounds)
        # A tracer does not show its device, so the choice was made for the default one.
        return lax.platform_dependent(
            *_equally_varying(x, w, bounds), cuda=on_hopper, default=batched_product
        )

    def _suits_hopper(self, x: jax.Array, w: jax.Array) -> bool:
        mesh = jax.sharding.get_abstract_mesh()
        mesh = jax.typeof(w).sharding.mesh if mesh.empty else mesh
        return (
            self.device.architecture == 90
            and jax.__version_info__ >= _OLDEST_FOR_HOPPER
            and x.dtype == w.dtype
            and x.dtype in (jnp.bfloat16, jnp.float16)
            and not any(size % _HOPPER_MULTIPLE for size in w.shape[1:])
            # The compiler cannot split a kernel.
            and (mesh.size <= 1 or len(mesh.manual_axes) == len(mesh.axis_names))
        )


def _equally_varying(*arrays: jax.Array) -> list[jax.Array]:
    """In a `shard_map` that checks, types all as differing between the same devices, as gradients will."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - own)) for own in varying]
    return [
        lax.pcast(a, names, to="varying") if names else a for a, names in zip(arrays, missing, strict=True)
    ]


def ragged_product(x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
    wide = jnp.promote_types(x.dtype, w.dtype)
    rows = jnp.roll(only_routed(x, bounds), -bounds[0], axis=0).astype(wide)
    y = lax.ragged_dot(rows, w.astype(wide), jnp.diff(bounds)).astype(x.dtype)
    return only_routed(jnp.roll(y, bounds[0], axis=0), bounds)


def batched_product(x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
    rows = len(x)
    # Half of an expert's even share: at most half as much work again, and three tiles for each expert.
    height = min(rows, -(-rows // (16 * len(w))) * 8)
    tiles = row_tiles(bounds, rows, height)
    sources = tiles.start[:, None] + jnp.arange(height)
    sources = jnp.where(sources < tiles.stop[:, None], sources, rows)
    tiled = x.at[sources].get(mode="fill", fill_value=0)
    y = jnp.einsum("tri,tio->tro", tiled, w[tiles.expert]).astype(x.dtype).reshape(sources.size, -1)
    expert = expert_of_each_row(bounds, rows)
    places = tiles.first_of_expert[expert] * height + jnp.arange(rows) - bounds[expert]
    return only_routed(jnp.take(y, places, axis=0, mode="clip"), bounds)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def on_hopper(x: jax.Array, w: jax.Array, bounds: jax.Array, interpret: Any = None) -> jax.Array:
    from shardax.kernels.experts.hopper_experts import hopper_product  # Pallas takes a second to import

    return hopper_product(x, w, bounds, False, interpret)


def _hopper_forward(x: jax.Array, w: jax.Array, bounds: jax.Array, interpret: Any) -> Any:
    return on_hopper(x, w, bounds, interpret), (x, w, bounds)


def _hopper_backward(interpret: Any, kept: Any, gradient: jax.Array) -> Any:
    from shardax.kernels.experts.hopper_experts import hopper_outer_product, hopper_product

    x, w, bounds = kept
    for_weight = hopper_outer_product(x, gradient, bounds, interpret)
    return hopper_product(gradient, w, bounds, True, interpret), for_weight, None


on_hopper.defvjp(_hopper_forward, _hopper_backward)
