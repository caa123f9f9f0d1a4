"""Products that Mosaic lays out by itself. They show that the emulator reads tensor cores as its authors do."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from shardax.kernels.ptx import emulator
from shardax.kernels.ptx.builder import Kernel
from shardax.kernels.trust.samples import exact_product, relative_error

SHAPE, HALF = (64, 64), jnp.bfloat16


def wgmma(a, b, out, shared):
    left = plgpu.load(a, layout=plgpu.Layout.WGMMA, optimized=False)
    shared[...] = plgpu.load(b, layout=plgpu.Layout.WGMMA_UPCAST_4X, optimized=False)  # takes plain stores
    plgpu.commit_smem()

    def product(sums):
        plgpu.wgmma(sums, left, shared.transpose((1, 0)))
        return sums[...]

    out[...] = pl.run_scoped(product, plgpu.ACC(SHAPE, jnp.float32))


def mma(a, b, out, _):
    left = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(HALF), optimized=False)
    right = plgpu.load(b.transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(HALF), optimized=False)
    out[...] = plgpu.mma(plgpu.layout_cast(jnp.zeros(SHAPE), plgpu.Layout.MMA_ACC(HALF)), left, right)


def mosaic_products(gpu):
    """Yields the name and the error of each emulated product."""
    a, b = np.random.default_rng(0).standard_normal((2, *SHAPE)).astype(HALF)
    result, swizzled = (
        jax.ShapeDtypeStruct(SHAPE, jnp.float32),
        (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)),
    )
    for body in (wgmma, mma):
        product = plgpu.kernel(
            body,
            out_type=result,
            scratch_types=[plgpu.SMEM(SHAPE, HALF, transforms=swizzled)],
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        )
        (text,) = gpu.compile(product, (a, b))[1][".ptx"]
        with mock.patch.object(emulator, "_SHARED_START", 1024):  # Mosaic counts on this alignment
            (y,) = emulator.emulate(Kernel(body.__name__, text, 1, 128, b.nbytes), [result], a, b)
        yield f"Mosaic's {body.__name__}", relative_error(y, exact_product(a, b.astype(np.float64).T))
