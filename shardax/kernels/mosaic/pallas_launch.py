"""Launching a thread program as a Pallas Mosaic GPU kernel. All use of Pallas and of MLIR is here."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic.gpu import FragmentedArray, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from shardax.kernels.ptx.builder import Kernel

_WARPGROUP = 128
# Newer releases refuse a kernel that may write to its operands, and older ones cannot be told.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType(), "write") else {}


def on_gpu(
    kernel: Kernel, operands: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    """Returns what `kernel` writes, in arrays like `results`."""

    def inlined(_: object, block: FragmentedArray, shared: ir.Value, *arrays: ir.Value) -> None:
        def address(ref: ir.Value, bits: int) -> ir.Value:
            return llvm.ptrtoint(ir.IntegerType.get_signless(bits), utils.memref_ptr(ref))

        arguments = [block.registers.item(), address(shared, 32)]
        arguments += [address(array, 64) for array in arrays]
        constraints = ",".join(["r", "r", *["l"] * len(arrays), "~{memory}"])  # r is 32 bits, and l is 64
        llvm.inline_asm(
            ir.Type.parse("!llvm.void"), arguments, kernel.text, constraints, has_side_effects=True
        )

    def body(*refs: object) -> None:
        read = plgpu.RefType(**_READ_ONLY)
        written = plgpu.RefType()
        types = (plgpu.Layout.WG_SPLAT(()), written, *[read] * len(operands), *[written] * len(results))
        *arrays, shared = refs
        run_ptx = plgpu.inline_mgpu(arg_types=types)(inlined)
        run_ptx(lax.axis_index("block"), shared, *arrays)

    return plgpu.kernel(
        body,
        kernel_name=kernel.name,
        out_type=list(results),
        scratch_types=[plgpu.SMEM((max(kernel.shared_bytes // 4, 1),), jnp.uint32)],
        grid=(kernel.blocks,),
        grid_names=("block",),
        num_threads=kernel.threads // _WARPGROUP,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*operands)
