"""The formats, which say what the codes of a packed weight mean. They are plain data, and need no JAX.

There are few forms in memory, and every scheme on disk maps onto one of them without loss.
"""

import dataclasses
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np

from shardax.aliases import Parsed
from shardax.errors import FormatError
from shardax.quant.levels import E2M1, E4M3, E8M0, NF4_TABLE

if TYPE_CHECKING:
    from jax import Array

Dtype = TypeVar("Dtype")

WORD_BITS = 32
_INTEGER_WIDTHS = (2, 3, 4, 5, 6, 8)
_DECODING = ("levels", "scale_levels", "has_offsets", "offsets_are_zeros")
_BY_STORED_NAME: dict[str, type["Format"]] = {}


def period(bits: int) -> int:
    """Returns the fewest codes of this width that fill whole words."""
    return WORD_BITS // math.gcd(bits, WORD_BITS)


class Format:
    """The base of all formats: `w = (levels[q] - zero) * scale + offset`, for each unsigned code `q`.

    A format of your own is a frozen dataclass that gives the first four attributes.

    Attributes:
        bits: The width of a code.
        group_size: The inputs that share a scale. None means all of a column's do.
        levels: The number that each of the `2**bits` codes stands for.
        stored_name: What a checkpoint calls the format, beside its fields. It must never change.
        scale_levels: If scales are bytes, the factor that each of the 256 stands for. Else they are floats.
        has_offsets: Whether a group has an offset beside its scale.
        offsets_are_zeros: Whether the offsets are uint8 values of `zero`. Else they are floats.
        has_divisor: Whether the quantizer gives each column a divisor, as the scales have too little range.
        scale_dtype: The dtype that the quantizer gives float scales, if it is not that of the weight.
    """

    bits: int
    group_size: int | None
    stored_name: ClassVar[str | None] = None
    scale_levels: ClassVar[Sequence[float] | None] = None
    offsets_are_zeros: ClassVar[bool] = False
    has_divisor: ClassVar[bool] = False
    scale_dtype: ClassVar[type[np.floating] | None] = None

    @property
    def levels(self) -> Sequence[float]:
        """The number that each code stands for."""
        raise FormatError(
            f"The format {type(self).__name__} does not say how it decodes. Give it `levels`, the number "
            "that each code stands for."
        )

    @property
    def has_offsets(self) -> bool:
        """Whether a group has an offset beside its scale."""
        return False

    @property
    def scales_are_bytes(self) -> bool:
        """Whether scales are uint8 codes of `scale_levels`."""
        return self.scale_levels is not None

    def part_dtypes(self, floats: Dtype) -> dict[str, Dtype | type[np.generic]]:
        """Returns the dtype of the scales, and of the offsets if there are any. Those that are floats get `floats`."""
        dtypes: dict[str, Dtype | type[np.generic]] = {
            "scales": np.uint8 if self.scales_are_bytes else floats
        }
        if self.has_offsets:
            dtypes["offsets"] = np.uint8 if self.offsets_are_zeros else floats
        return dtypes

    @property
    def plain(self) -> "Format":
        """The format that the kernels see. It is another one only if the scales are compressed themselves."""
        return self

    def plain_parts(self, scales: "Array", offsets: "Array | None") -> "tuple[Array, Array | None]":
        """Returns the scales and the offsets `[..., groups, out]` as `plain` has them."""
        return scales, offsets

    def groups(self, inputs: int) -> int:
        """Returns the number of scales in a column of `inputs` values. The last group may be short."""
        return 1 if self.group_size is None else -(-inputs // self.group_size)

    def to_json(self) -> dict[str, Parsed]:
        """Returns the stored name and the fields."""
        if self.stored_name is None or not dataclasses.is_dataclass(self):
            raise FormatError(
                f"The format {type(self).__name__} cannot be saved. Make it a frozen dataclass with a "
                "`stored_name`."
            )
        fields = dataclasses.fields(_BY_STORED_NAME[self.stored_name])  # type: ignore[arg-type]
        return {"name": self.stored_name, **{field.name: getattr(self, field.name) for field in fields}}

    @staticmethod
    def from_json(stored: Mapping[str, Parsed]) -> "Format":
        """Returns the format that `to_json` described."""
        fields = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
        name = fields.pop("name", None)
        if not isinstance(name, str) or name not in _BY_STORED_NAME:
            raise FormatError(
                f"The format {name!r} is unknown to this release, which has {list(_BY_STORED_NAME)}. "
                "If it is a format of your own, import its class first."
            )
        try:
            return _BY_STORED_NAME[name](**fields)
        except TypeError as error:
            raise FormatError(f"The format {name!r} cannot have the stored fields {fields}.") from error

    def check(self) -> None:
        """Raises `FormatError` unless the format says how its codes are laid out and what they mean."""
        bits = getattr(self, "bits", None)
        if type(bits) is not int or bits not in _INTEGER_WIDTHS:
            raise FormatError(f"{self!r}: bits must be one of {_INTEGER_WIDTHS}, not {bits!r}.")
        size = getattr(self, "group_size", "missing")
        step = period(bits)
        if size is not None and (type(size) is not int or size <= 0 or size % step):
            raise FormatError(
                f"{self!r}: a group must fill whole 32-bit words, so group_size must be a positive "
                f"multiple of {step}, not {size!r}."
            )
        self._check_levels("levels", 1 << bits)
        if self.scales_are_bytes:
            self._check_levels("scale_levels", 256)

    def _check_levels(self, name: str, count: int) -> None:
        levels = getattr(self, name)
        if np.shape(levels) != (count,) or np.asarray(levels).dtype.kind not in "iuf":
            raise FormatError(f"{self!r}: {name} must be {count} numbers, not {reprlib.repr(levels)}.")

    def __post_init__(self) -> None:
        self.check()

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # A subclass is saved, exported and quantized as its parent is, so it must mean the same.
        parent = next((base for base in cls.__mro__[1:] if vars(base).get("stored_name")), None)
        changed = [name for name in _DECODING if name in vars(cls)]
        if parent and changed:
            raise FormatError(
                f"{cls.__name__} changes the {changed[0]} of {parent.__name__}. Derive it from Format instead."
            )
        name = vars(cls).get("stored_name")
        if name:
            # The same class may be defined again, as when a notebook's cell is run twice.
            owner = _BY_STORED_NAME.get(name, cls)
            if (owner.__module__, owner.__name__) != (cls.__module__, cls.__name__):
                raise FormatError(
                    f"{owner.__name__} has the stored_name {name!r}. Give {cls.__name__} another."
                )
            _BY_STORED_NAME[name] = cls


@dataclasses.dataclass(frozen=True)
class Affine(Format):
    """Unsigned codes with a float scale and offset for each group, as in MLX: `w = q * scales + offsets`."""

    bits: int = 4
    group_size: int = 64
    stored_name = "affine"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size is None:
            raise FormatError(f"{self!r} needs a group size, such as 64. For one scale a column, use Int8().")

    @property
    def levels(self) -> Sequence[float]:
        return range(1 << self.bits)

    @property
    def has_offsets(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class Integer(Format):
    """Integers with a scale for each group, as in compressed-tensors, GPTQ and AWQ: `w = (q - zero) * scales`.

    `q` is unsigned. `zero` is `2**(bits - 1)` if `symmetric`, and otherwise stands in `offsets` as uint8.
    """

    bits: int
    group_size: int | None = None
    symmetric: bool = True
    stored_name = "integer"
    offsets_are_zeros = True

    @property
    def levels(self) -> Sequence[float]:
        zero = 1 << (self.bits - 1) if self.symmetric else 0
        return range(-zero, (1 << self.bits) - zero)

    @property
    def has_offsets(self) -> bool:
        return not self.symmetric

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Integer) and dataclasses.astuple(self) == dataclasses.astuple(other)

    def __hash__(self) -> int:
        return hash((self.bits, self.group_size, self.symmetric))


@dataclasses.dataclass(frozen=True, eq=False)
class Int8(Integer):
    """Symmetric 8-bit integers with one scale for each output. It equals `Integer(8)`."""

    bits: int = dataclasses.field(default=8, init=False, repr=False)
    group_size: int | None = dataclasses.field(default=None, init=False, repr=False)
    symmetric: bool = dataclasses.field(default=True, init=False, repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Int4(Integer):
    """Symmetric 4-bit integers in groups, which transformers and vLLM read. It equals `Integer(4, group_size)`."""

    bits: int = dataclasses.field(default=4, init=False, repr=False)
    group_size: int | None = 128
    symmetric: bool = dataclasses.field(default=True, init=False, repr=False)


@dataclasses.dataclass(frozen=True)
class MXFP4(Format):
    """4-bit floats in groups of 32 that share a power of two: `w = E2M1[q] * 2**(scales - 127)`."""

    bits = 4
    group_size = 32
    stored_name = "mxfp4"
    levels = E2M1
    scale_levels = E8M0


@dataclasses.dataclass(frozen=True)
class MXFP8(Format):
    """8-bit floats in groups of 32 that share a power of two: `w = E4M3[q] * 2**(scales - 127)`."""

    bits = 8
    group_size = 32
    stored_name = "mxfp8"
    levels = E4M3
    scale_levels = E8M0


@dataclasses.dataclass(frozen=True)
class NVFP4(Format):
    """4-bit floats in groups of 16: `w = E2M1[q] * E4M3[scales]`. A global scale is the array's `divisor`."""

    bits = 4
    group_size = 16
    stored_name = "nvfp4"
    levels = E2M1
    scale_levels = E4M3
    has_divisor = True


@dataclasses.dataclass(frozen=True)
class FP8(Format):
    """8-bit floats with float scales: `w = E4M3[q] * scales`. By default there is one scale for each output."""

    bits = 8
    group_size: int | None = None
    stored_name = "fp8"
    levels = E4M3


@dataclasses.dataclass(frozen=True)
class NF4(Format):
    """QLoRA's 4-bit codes for 16 quantiles of the normal distribution: `w = table[q] * scales`."""

    bits = 4
    group_size: int = 64
    stored_name = "nf4"
    levels = NF4_TABLE
