"""Launching a thread program as a Pallas Mosaic GPU kernel. All use of Pallas and of MLIR is here."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from shardax.kernels.ptx.builder import Kernel

_WARPGROUP = 128
# Newer releases refuse a kernel that may write to its operands, and older ones cannot be told.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType(), "write") else {}


def on_gpu(kernel: Kernel, operands: Sequence[jax.Array], results: Sequence[Any]) -> list[jax.Array]:
    """Returns what `kernel` writes, in arrays like `results`."""

    def inlined(_: Any, block: Any, shared: Any, *arrays: Any) -> None:
        def address(ref: Any, bits: int) -> Any:
            return llvm.ptrtoint(ir.IntegerType.get_signless(bits), utils.memref_ptr(ref))

        arguments = [block.registers.item(), address(shared, 32), *(address(array, 64) for array in arrays)]
        constraints = ",".join(["r", "r", *"l" * len(arrays), "~{memory}"])
        llvm.inline_asm(
            ir.Type.parse("!llvm.void"), arguments, kernel.text, constraints, has_side_effects=True
        )

    def body(*refs: Any) -> None:
        read = plgpu.RefType(**_READ_ONLY)
        written = plgpu.RefType()
        types = (plgpu.Layout.WG_SPLAT(()), written, *[read] * len(operands), *[written] * len(results))
        plgpu.inline_mgpu(arg_types=types)(inlined)(lax.axis_index("block"), refs[-1], *refs[:-1])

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
