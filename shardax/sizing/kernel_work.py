"""The arithmetic and the memory traffic of one kernel of a compiled program."""

import dataclasses
import math
import re
from typing import NamedTuple

from shardax.kernels.attention import stand_in
from shardax.sizing.hlo import HloInstruction, HloModule

_SLICES = ("slice", "dynamic-slice", "gather")
_UPDATES = ("dynamic-update-slice", "scatter")
_ELEMENTWISE_VIEWS = ("bitcast", "convert", "reshape")
_PALLAS_MATMULS = re.compile(r"grouped_|packed_")  # the names of shardax's Pallas kernels that multiply
_FLASH_UNITS = {stand_in.FORWARD: "flash forward", stand_in.BACKWARD: "flash backward"}
# Starting and ending a block of queries takes a flash kernel as long as this many keys.
_BLOCK_OVERHEAD_KEYS = 384


class MatmulWork(NamedTuple):
    """One matrix product.

    Attributes:
        unit: What computes it: "fp8", "bf16", "tf32", "fp32", "flash forward" or "flash backward".
        flops: Its arithmetic.
        efficiency: The share of the unit's usual speed that it reaches.
    """

    unit: str
    flops: float
    efficiency: float = 1.0


@dataclasses.dataclass(frozen=True)
class Work:
    """The work of one kernel.

    Attributes:
        nbytes: The bytes that it reads and writes.
        products: Its matrix products.
        is_opaque: Whether it is a custom call whose arithmetic is not known.
    """

    nbytes: float
    products: tuple[MatmulWork, ...] = ()
    is_opaque: bool = False


def work_of(kernel: HloInstruction, module: HloModule) -> Work:
    """Returns the work of an instruction that is no loop, conditional or collective."""
    if kernel.operation == "fusion":
        body = module.computations[kernel.called[0]]
        return Work(_bytes_of_fusion(body), _products_in(body, module))
    if kernel.opcode == "custom-call":
        return _work_of_call(kernel)
    if kernel.opcode == "dot":
        return Work(_operand_bytes(kernel) + kernel.nbytes, (_dot_product(kernel),))
    if kernel.operation in _SLICES:
        sliced = kernel.nbytes
        if kernel.opcode.endswith("-start"):  # the result of a start also lists its operands
            sliced -= _operand_bytes(kernel)
        return Work(2 * sliced)
    if kernel.operation in _UPDATES:
        return Work(2 * _bytes_written(kernel))
    if kernel.operation == "copy":
        return Work(2 * _operand_bytes(kernel))
    return Work(_operand_bytes(kernel) + kernel.nbytes)


def _operand_bytes(kernel: HloInstruction) -> float:
    return sum(operand.nbytes for operand in kernel.operands)


def _products_in(body: list[HloInstruction], module: HloModule) -> tuple[MatmulWork, ...]:
    products: list[MatmulWork] = []
    for instruction in body:
        if instruction.opcode in ("dot", "scaled-dot"):
            products.append(_dot_product(instruction))
        elif instruction.opcode == "custom-call":
            products += _work_of_call(instruction).products
        elif instruction.opcode == "fusion":
            products += _products_in(module.computations[instruction.called[0]], module)
    return tuple(products)


def _dot_product(dot: HloInstruction) -> MatmulWork:
    """Returns the work of a `dot`, or of the call to cuBLAS that XLA has made of one."""
    left = dot.operands[0].arrays[0]
    axes = dot.attribute(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^}\]]*)') or ""
    summed = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes))
    flops = 2 * math.prod(dot.arrays[0].shape) * summed
    if left.nbytes <= math.prod(left.shape):  # at most one byte for each element
        return MatmulWork("fp8", flops)
    if left.dtype in ("bf16", "f16"):
        return MatmulWork("bf16", flops)
    is_exact = left.dtype != "f32" or "highest" in dot.attributes.lower()
    return MatmulWork("fp32" if is_exact else "tf32", flops)


def _work_of_call(call: HloInstruction) -> Work:
    """Returns the work of a custom call. Attention, cuBLAS, CUB and shardax's own matmuls are recognised."""
    target = call.attribute(r'custom_call_target="([^"]*)"') or ""
    results = [array for array in call.arrays if array.dtype not in ("u8", "s8")]  # those are workspaces
    nbytes = _operand_bytes(call) + sum(array.nbytes for array in results)
    if target in _FLASH_UNITS:
        flops = int(call.attribute(r"flops = (\d+)") or 0)
        keys = int(call.attribute(r"keys = (\d+)") or 1)
        efficiency = keys / (keys + _BLOCK_OVERHEAD_KEYS)
        return Work(nbytes, (MatmulWork(_FLASH_UNITS[target], flops, efficiency),))
    if target == "__cublas$triangularSolve":
        flops = math.prod(results[0].shape) * call.operands[0].arrays[0].shape[-1]
        return Work(nbytes, (MatmulWork("fp32", flops),))
    if target.startswith("__cublas$"):
        return Work(nbytes, (_dot_product(call),))
    if target.startswith("mosaic_gpu") and _PALLAS_MATMULS.search(call.source):
        arrays = (array for operand in call.operands for array in operand.arrays)
        rows = next(array for array in arrays if array.dtype in ("bf16", "f16"))
        flops = 2 * math.prod(rows.shape) * results[0].shape[-1]
        return Work(nbytes, (MatmulWork("bf16", flops),))
    if not call.operands:  # it only allocates memory
        return Work(0)
    return Work(nbytes, is_opaque=not target.startswith(("__cub", "xla.gpu.ext.cub")))


def _bytes_of_fusion(body: list[HloInstruction]) -> float:
    """Returns the bytes that a fusion moves. It reads only what it slices, and writes only what it updates."""
    users: dict[HloInstruction, list[HloInstruction]] = {instruction: [] for instruction in body}
    for instruction in body:
        for operand in instruction.operands:
            users[operand].append(instruction)

    def share_read(value: HloInstruction) -> float:
        if not users[value] or not value.nbytes:
            return 1
        return min(sum(share_read_by(user, value) for user in users[value]), 1)

    def share_read_by(user: HloInstruction, value: HloInstruction) -> float:
        if user.opcode in _ELEMENTWISE_VIEWS:
            return share_read(user)
        if user.operands[0] is value and user.opcode in _SLICES:
            return user.nbytes / value.nbytes
        if user.operands[0] is value and user.opcode in _UPDATES:
            return 0
        return 1

    read = sum(each.nbytes * share_read(each) for each in body if each.opcode == "parameter")
    return read + _bytes_written(body[-1])


def _bytes_written(result: HloInstruction) -> float:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_bytes_written, result.operands))
    if result.operation == "dynamic-update-slice":
        return result.operands[1].nbytes
    if result.operation == "scatter":  # it reads what it adds to
        return 2 * result.operands[-1].nbytes
    return result.nbytes
