"""The registers of an emulated warpgroup, and the instructions that only compute with them."""

import operator
from collections.abc import Callable, Mapping

import ml_dtypes
import numpy as np

from shardax.kernels.ptx.parser import Instruction, elements

LANES = 128
_UNSET = 0xFFFFFFFF  # NaN in every float type, and outside every array


class EmulationFault(Exception):
    """A program did something whose outcome on a GPU is undefined."""


def _every_half(exponent_bits: int) -> np.ndarray:
    """Returns the value of each 16-bit pattern. It works from the fields, as this thread may flush subnormals."""
    bits = np.arange(1 << 16)
    mantissa_bits = 15 - exponent_bits
    top = (1 << exponent_bits) - 1
    exponent = bits >> mantissa_bits & top
    mantissa = bits % (1 << mantissa_bits)
    finite = np.ldexp(mantissa / 2**mantissa_bits + (exponent > 0), np.maximum(exponent, 1) - top // 2)
    special = np.where(mantissa, np.nan, np.inf)
    sign = 1 - 2 * (bits >> 15)
    return np.where(exponent == top, special, finite) * sign


HALVES = {"bf16": _every_half(8), "f16": _every_half(5)}
_FLOATS: dict[str, type] = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}
_WIDTHS = (8, 16, 32, 64)
_INTEGERS: dict[str, np.dtype] = {
    "pred": np.dtype(bool),
    **{f"b{bits}": np.dtype(f"uint{bits}") for bits in _WIDTHS},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in _WIDTHS},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in _WIDTHS},
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "bfe": lambda value, start, count: value >> start & (1 << count) - 1,
    "fma": lambda a, b, c: a * b + c,
}


class RegisterFile:
    """The bits of each register in each of 128 lanes. A write reaches only the lanes that are `on`.

    It faults on a use of registers that a `wgmma` still has: `summed` may not be touched, and `lent`
    not be written. `unfenced` were written since the last `wgmma.fence`.
    """

    def __init__(self, presets: Mapping[str, int | np.ndarray]) -> None:
        self._bits = {
            name: np.broadcast_to(np.asarray(value, np.uint64), LANES) for name, value in presets.items()
        }
        self.on: np.ndarray | None = None
        self.summed: set[str] = set()
        self.lent: set[str] = set()
        self.unfenced: set[str] = set()

    def read(self, operand: str, kind: str) -> np.ndarray:
        """Returns a register or a literal. Floats come as float64, and pairs of them as `[lanes, 2]`."""
        if operand in self.summed:
            raise EmulationFault(f"{operand} is read while a wgmma still sums into it")
        bits = self._bits.get(operand)
        if bits is None:
            if operand[0] == "!":
                return ~self.read(operand[1:], kind)
            bits = np.full(LANES, _literal(operand) % (1 << 64), np.uint64)
            self._bits[operand] = bits
        if kind in _INTEGERS:
            return bits.astype(_INTEGERS[kind], copy=False)
        if kind == "f32":
            return bits.astype(np.uint32, copy=False).view(np.float32).astype(np.float64)
        if kind in HALVES:
            return HALVES[kind][bits.astype(np.uint16)]
        pairs = bits.astype(np.uint32).view(np.uint16).reshape(LANES, 2)
        return HALVES[kind.removesuffix("x2")][pairs]

    def write(self, name: str, values: np.ndarray, kind: str) -> None:
        """Stores `values`, as `read` gives them, rounded or wrapped to `kind`."""
        if name in self.summed or name in self.lent:
            raise EmulationFault(f"{name} is written while a wgmma still uses it")
        if kind in _INTEGERS:
            bits = values.astype(_INTEGERS[kind.replace("s", "u")], copy=False)
        else:
            rounded: np.ndarray = values.astype(_FLOATS[kind.removesuffix("x2")])
            bits = rounded.reshape(-1).view(np.uint16 if kind in HALVES else np.uint32)
        if self.on is not None:
            bits = np.where(self.on, bits, self._bits.get(name, np.uint32(_UNSET)))
        self._bits[name] = bits
        self.unfenced.add(name)

    def address(self, operand: str, bits: int) -> np.ndarray:
        """Returns what `[base+offset]` points to."""
        base, _, offset = operand.strip("[ ]").partition("+")
        return self.read(base.strip(), f"u{bits}").astype(np.int64) + int(offset or 0)

    def compute(self, instruction: Instruction) -> None:
        """Runs an instruction that touches no memory."""
        _, name, modifiers, (target, *sources), _ = instruction
        if name in _OPERATIONS and not {"hi", "wide"} & set(modifiers):
            kind = modifiers[-1]
            values = [self.read(source, kind) for source in sources]
            self.write(target, _OPERATIONS[name](*values), kind)
        else:  # each other instruction has a method of its name
            getattr(self, f"_{name}")(modifiers, target, *sources)

    def _mov(self, modifiers: tuple[str, ...], target: str, source: str) -> None:
        kind = modifiers[-1].replace("f", "b")
        targets = elements(target)
        sources = elements(source)
        if len(targets) == len(sources):
            self.write(target, self.read(source, kind), kind)
            return
        part = f"u{int(kind[1:]) // max(len(targets), len(sources))}"
        if len(sources) > 1:
            joined = np.stack([self.read(name, part) for name in sources], 1)
            self.write(target, joined.view(_INTEGERS[kind])[:, 0], kind)
            return
        columns = self.read(source, kind)[:, None].copy().view(_INTEGERS[part]).T
        for name, column in zip(targets, columns, strict=True):
            self.write(name, column, part)

    _cvta = _mov

    def _cvt(self, modifiers: tuple[str, ...], target: str, *sources: str) -> None:
        *_, to, kind = modifiers
        values = [self.read(source, kind) for source in reversed(sources)]
        self.write(target, np.stack(values, 1) if len(values) > 1 else values[0], to)

    def _mul(self, modifiers: tuple[str, ...], target: str, a: str, b: str, addend: str = "0") -> None:
        which, kind = modifiers
        bits = int(kind[1:])
        wide = f"{kind[0]}{2 * bits}"
        product = self.read(a, kind).astype(_INTEGERS[wide]) * self.read(b, kind)
        if which == "hi":
            product = (product >> bits).astype(_INTEGERS[kind])
            wide = kind
        self.write(target, product + self.read(addend, wide), wide)

    _mad = _mul

    def _setp(self, modifiers: tuple[str, ...], target: str, a: str, b: str) -> None:
        comparison, kind = modifiers
        self.write(target, _COMPARISONS[comparison](self.read(a, kind), self.read(b, kind)), "pred")

    def _selp(self, modifiers: tuple[str, ...], target: str, a: str, b: str, condition: str) -> None:
        kind = modifiers[-1].replace("f", "b")
        selected = np.where(self.read(condition, "pred"), self.read(a, kind), self.read(b, kind))
        self.write(target, selected, kind)

    def _prmt(self, _: object, target: str, low: str, high: str, selector: str) -> None:
        pool = np.stack([self.read(low, "b32"), self.read(high, "b32")], 1).view(np.uint8)
        nibbles = self.read(selector, "b32")[:, None] >> np.array([0, 4, 8, 12], np.uint32)
        chosen = pool[np.arange(LANES)[:, None], nibbles & 7]
        signs = (chosen >> 7) * 0xFF
        result = np.where(nibbles & 8, signs, chosen)
        self.write(target, result.view(np.uint32)[:, 0], "b32")

    def _lop3(self, _: object, target: str, *sources: str) -> None:
        a, b, c = (self.read(source, "b32") for source in sources[:3])
        truth_table = _literal(sources[3])
        result = np.zeros(LANES, np.uint32)
        for row in range(8):
            if truth_table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        self.write(target, result, "b32")

    def _shfl(self, modifiers: tuple[str, ...], target: str, value: str, lane: str, *_: str) -> None:
        own = np.arange(LANES)
        other = self.read(lane, "s32") % 32
        source = {"idx": own // 32 * 32 + other, "bfly": own ^ other}[modifiers[1]]
        self.write(target, self.read(value, "b32")[source], "b32")

    def _redux(self, modifiers: tuple[str, ...], target: str, value: str, _: str) -> None:
        _, name, kind = modifiers
        by_warp = self.read(value, kind).reshape(-1, 32)
        self.write(target, _OPERATIONS[name].reduce(by_warp, 1).repeat(32), kind)  # type: ignore[attr-defined]

    def _elect(self, _: object, targets: str, mask: str) -> None:
        self.write(targets.partition("|")[2].strip(), np.arange(LANES) % 32 == 0, "pred")


def _literal(text: str) -> int:
    """Returns the bits of a number. Any other name is a register that nothing has written yet."""
    if text[:2].lower() == "0f":
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) if text[0] in "-0123456789" else _UNSET
