"""One device's grouped product with dense experts on an accelerator, without a loop over the experts.

On Hopper, bfloat16 and float16 take the Pallas kernels of `hopper_experts`. Other GPUs take one batched matmul of
equal tiles of rows, each with a copy of its expert. A TPU takes XLA's own grouped matmul.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardax.kernels.expert_tiles import expert_of_each_row, only_routed, row_tiles
from shardax.kernels.mosaic.limits import device_obstacle
from shardax.kernels.platforms import on_platform
from shardax.kernels.problems import Device
from shardax.kernels.rounding import ceil_div, rounded_up
from shardax.kernels.slower import announce
from shardax.kernels.trust.cases import Case
from shardax.kernels.trust.first_use import first_use_obstacle
from shardax.kernels.varying import equally_varying, mesh_of

_HOPPER_MULTIPLE = 64
_CASE_BOUNDS = (3, 8, 8, 470, 600)  # experts that share a block of rows, an empty one, and one of many steps
_CASE_ROWS = 610

_Residuals = tuple[jax.Array, jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class DenseExperts:
    """The product on a kind of device."""

    device: Device

    def __call__(self, x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
        """Returns rows `bounds[e]` to `bounds[e + 1]` of `x` times `w[e]`, in the dtype of `x`. Other rows are zero."""
        if self.device.platform == "tpu":
            return ragged_product(x, w, bounds)
        case = ExpertsCase.like(w)
        mesh = mesh_of(w)
        is_local = mesh.size <= 1 or mesh.are_all_axes_manual  # the compiler cannot split a kernel
        if not is_local or x.dtype != w.dtype or case.obstacle(self.device, interpret=False):
            return batched_product(x, w, bounds)
        if cause := first_use_obstacle(case, self.device):
            announce("Dense experts take a slower batched matmul", cause, "")
            return batched_product(x, w, bounds)
        return on_hopper(*equally_varying((x, w, bounds)))


def ragged_product(x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
    """Multiplies by `lax.ragged_dot`, for which the rows are rolled so that the first group starts at zero."""
    wide = jnp.promote_types(x.dtype, w.dtype)
    rows = jnp.roll(only_routed(x, bounds), -bounds[0], axis=0).astype(wide)
    y = lax.ragged_dot(rows, w.astype(wide), jnp.diff(bounds)).astype(x.dtype)
    return only_routed(jnp.roll(y, bounds[0], axis=0), bounds)


def batched_product(x: jax.Array, w: jax.Array, bounds: jax.Array) -> jax.Array:
    """Gathers the rows into equal tiles, multiplies each tile by its expert, and gathers the results back."""
    rows = len(x)
    # Half of an expert's even share: at most half as much work again, and three tiles for each expert.
    height = min(rows, rounded_up(ceil_div(rows, 2 * len(w)), 8))
    tiles = row_tiles(bounds, rows, height)
    sources = tiles.start[:, None] + jnp.arange(height)
    sources = jnp.where(sources < tiles.stop[:, None], sources, rows)
    tiled = x.at[sources].get(mode="fill", fill_value=0)
    y = jnp.einsum("tri,tio->tro", tiled, w[tiles.expert]).astype(x.dtype).reshape(sources.size, -1)
    expert = expert_of_each_row(bounds, rows)
    places = tiles.first_of_expert[expert] * height + jnp.arange(rows) - bounds[expert]
    return only_routed(jnp.take(y, places, axis=0, mode="clip"), bounds)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def on_hopper(x: jax.Array, w: jax.Array, bounds: jax.Array, interpret: object = None) -> jax.Array:
    """Multiplies by the Pallas kernels. `interpret` has the options of their interpreter, to run them on a CPU."""
    from shardax.kernels.experts.hopper_experts import hopper_product  # Pallas takes a second to import

    by_kernel = functools.partial(hopper_product, transposed=False, interpret=interpret)
    return on_platform("cuda" if interpret is None else "cpu", by_kernel, batched_product, x, w, bounds)


def _hopper_forward(
    x: jax.Array, w: jax.Array, bounds: jax.Array, interpret: object
) -> tuple[jax.Array, _Residuals]:
    return on_hopper(x, w, bounds, interpret), (x, w, bounds)


def _hopper_backward(
    interpret: object, residuals: _Residuals, gradient: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    from shardax.kernels.experts.hopper_experts import hopper_outer_product, hopper_product

    def by_kernels(
        gradient: jax.Array, x: jax.Array, w: jax.Array, bounds: jax.Array
    ) -> tuple[jax.Array, ...]:
        d_x = hopper_product(gradient, w, bounds, True, interpret)
        return d_x, hopper_outer_product(x, gradient, bounds, interpret)

    def elsewhere(
        gradient: jax.Array, x: jax.Array, w: jax.Array, bounds: jax.Array
    ) -> tuple[jax.Array, ...]:
        _, pull_back = jax.vjp(lambda x, w: batched_product(x, w, bounds), x, w)
        return pull_back(gradient)

    platform = "cuda" if interpret is None else "cpu"
    d_x, d_w = on_platform(platform, by_kernels, elsewhere, gradient, *residuals)
    return d_x, d_w, None


on_hopper.defvjp(_hopper_forward, _hopper_backward)


@dataclasses.dataclass(frozen=True)
class ExpertsCase(Case):
    """The Hopper kernels' product and both its gradients, for experts `[inputs, outputs]`."""

    dtype: str
    inputs: int
    outputs: int

    @staticmethod
    def like(w: jax.Array) -> "ExpertsCase":
        """Returns a case with the same tiles, which depend on whether a size is a multiple of 128."""
        inputs, outputs = (min(size, 512 + size % 128) for size in w.shape[1:])
        return ExpertsCase(w.dtype.name, inputs, outputs)

    def __str__(self) -> str:
        return f"dense experts, {self.dtype} {self.inputs}×{self.outputs}"

    @property
    def subject(self) -> str:
        return "the kernel for dense experts"

    def obstacle(self, device: Device, *, interpret: bool) -> str | None:
        if interpret:
            return "only the kernels that are PTX have an emulator"
        if device.architecture != 90:
            return f"the kernel for dense experts needs an NVIDIA sm90 GPU, not {device}"
        sizes_fit = self.inputs % _HOPPER_MULTIPLE == 0 and self.outputs % _HOPPER_MULTIPLE == 0
        if self.dtype not in ("bfloat16", "float16") or not sizes_fit:
            return f"the kernel for dense experts takes 16-bit floats in multiples of {_HOPPER_MULTIPLE}"
        return device_obstacle(device)

    def operands(self) -> tuple[np.ndarray, ...]:
        random = np.random.default_rng(0)
        experts = len(_CASE_BOUNDS) - 1
        shapes = (_CASE_ROWS, self.inputs), (experts, self.inputs, self.outputs), (_CASE_ROWS, self.outputs)
        x, w, gradient = (random.standard_normal(shape, np.float32).astype(self.dtype) for shape in shapes)
        return x, w, gradient, np.array(_CASE_BOUNDS, np.int32)

    def by_kernel(self, *operands: jax.Array, interpret: bool) -> Sequence[jax.Array]:
        x, w, gradient, bounds = operands
        y, pull_back = jax.vjp(lambda x, w: on_hopper(x, w, bounds), x, w)
        return y, *pull_back(gradient)

    def by_xla(self, *operands: jax.Array) -> Sequence[jax.Array]:
        x, w, gradient = (array.astype(jnp.float32) for array in operands[:3])
        y, pull_back = jax.vjp(lambda x, w: batched_product(x, w, operands[3]), x, w)
        return y, *pull_back(gradient)
