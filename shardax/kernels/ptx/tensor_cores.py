"""`mma` and `wgmma` for 16-bit floats, with the operands spread over the lanes as the PTX manual lays out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardax.kernels.ptx.memories import IN_FLIGHT, SharedMemory
from shardax.kernels.ptx.parser import Instruction, elements
from shardax.kernels.ptx.registers import HALVES, LANES, EmulationFault, RegisterFile

_SWIZZLE_BYTES = {1: 128, 2: 64, 3: 32}


class _RunningProduct(NamedTuple):
    """The registers and the bytes of shared memory that a `wgmma` uses until it is waited for."""

    sums: list[str]
    left: list[str]
    places: np.ndarray


def mma(registers: RegisterFile, instruction: Instruction) -> None:
    """Runs `mma.m16n8k16` in each of the four warps."""
    kind = instruction.modifiers[-2]
    (target, a, b, c) = map(elements, instruction.operands)
    if instruction.modifiers[2:5] != ("m16n8k16", "row", "col"):
        raise NotImplementedError(instruction.text)
    # Register i of lane 4g + t holds column g of the rows 8i + 2t and the next.
    right = _pairs(registers, b, kind).transpose(1, 0, 3, 4, 2).reshape(4, 16, 8)
    _add_product(registers, target, c, _left(registers, a, kind) @ right)


class AsynchronousProducts:
    """The `wgmma` instructions of one warpgroup, with the left operand in registers."""

    def __init__(self, registers: RegisterFile, shared: SharedMemory, warps: np.ndarray) -> None:
        self._registers = registers
        self._shared = shared
        self._warps = warps
        self._groups: list[list[_RunningProduct]] = [[]]

    def run(self, instruction: Instruction) -> None:
        """Runs any `wgmma` instruction."""
        match instruction.modifiers[0]:
            case "fence":
                self._registers.unfenced.clear()
            case "commit_group":
                self._groups.append([])
            case "wait_group":
                while len(self._groups) - 1 > int(instruction.operands[0]):
                    for product in self._groups.pop(0):
                        self._shared.finish_read(self._warps, product.places)
            case _:
                self._multiply(instruction)
        running = [product for group in self._groups for product in group]
        if instruction.modifiers[0] == "wait_group":  # a running product may share bytes with a finished one
            for product in running:
                self._shared.read(self._warps, product.places, IN_FLIGHT)
        self._registers.summed = {name for product in running for name in product.sums}
        self._registers.lent = {name for product in running for name in product.left}

    def _multiply(self, instruction: Instruction) -> None:
        registers = self._registers
        kind = instruction.modifiers[-1]
        sums, left, (descriptor,), (add,), *flags = map(elements, instruction.operands)
        if flags != [["1"], ["1"], ["0"]] or not registers.read(add, "pred").all():
            raise NotImplementedError(instruction.text)
        if registers.unfenced & {*sums, *left}:
            raise EmulationFault("a wgmma uses registers that were written after the last wgmma.fence")
        fields = int(registers.read(descriptor, "b64")[0])
        start = (fields & 0x3FFF) << 4
        stride = (fields >> 32 & 0x3FFF) << 4
        width = _SWIZZLE_BYTES[fields >> 62]
        column, chunk = np.indices((2 * len(sums), 2))
        addresses = start + column // 8 * stride + column % 8 * width + 16 * chunk
        addresses ^= (addresses >> 7) % (width // 16) << 4
        places = self._shared.places(addresses.reshape(-1), 16).reshape(1, -1)
        data = self._shared.read(self._warps, places, IN_FLIGHT)
        right = HALVES[kind][data.view(np.uint16)].reshape(-1, 16).T
        registers.summed.difference_update(sums)  # one product may follow another into the same sums
        _add_product(registers, sums, sums, _left(registers, left, kind) @ right)
        registers.unfenced.difference_update(sums)
        self._groups[-1].append(_RunningProduct(sums, left, places))


def _pairs(registers: RegisterFile, names: Sequence[str], kind: str) -> np.ndarray:
    """Returns `[register, warp, g, t, 2]`, where a lane is `4g + t`."""
    return np.stack([registers.read(name, f"{kind}x2") for name in names]).reshape(len(names), 4, 8, 4, 2)


def _left(registers: RegisterFile, names: Sequence[str], kind: str) -> np.ndarray:
    """Returns `[warp, 16, 16]`. Register `2j + i` holds row `8i + g` of the columns `8j + 2t` and the next."""
    return (
        _pairs(registers, names, kind)
        .reshape(2, 2, 4, 8, 4, 2)
        .transpose(2, 1, 3, 0, 4, 5)
        .reshape(4, 16, 16)
    )


def _add_product(
    registers: RegisterFile, targets: Sequence[str], addends: Sequence[str], product: np.ndarray
) -> None:
    """Adds `product` `[warp, 16, n]`. Register `4j + 2i + e` holds row `8i + g` of column `8j + 2t + e`."""
    spread = product.reshape(4, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, LANES)
    totals = [registers.read(name, "f32") + values for name, values in zip(addends, spread, strict=True)]
    for name, total in zip(targets, totals, strict=True):
        registers.write(name, total, "f32")
