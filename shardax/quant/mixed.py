"""`Mixed`: a size for a model's weights, in the place of a format."""

import dataclasses
import numbers
from collections.abc import Sequence

from shardax.errors import FormatError
from shardax.quant.formats import Affine, Format


@dataclasses.dataclass(frozen=True)
class Mixed:
    """A target size, which you pass in place of a format. The weights that matter most get the widest `formats`.

    It needs calibration data:

        packed = sx.quantize(model, sx.Mixed(4.5), calibration="book.txt")

    Attributes:
        bits: The most bits for each weight on average, with the scales counted.
        formats: The formats to choose from. The default is the affine ones, which one export can hold together.
    """

    bits: float
    formats: Sequence[Format] = tuple(Affine(bits, 64) for bits in (2, 3, 4, 5, 6, 8))

    def __post_init__(self) -> None:
        is_number = isinstance(self.bits, numbers.Real) and not isinstance(self.bits, bool)
        if not is_number or not 0 < float(self.bits) <= 32:
            raise FormatError(
                f"The bits of Mixed must be a number up to 32, such as 4.5, but are {self.bits!r}."
            )
        formats = tuple(self.formats) if isinstance(self.formats, Sequence) else ()
        if not formats or not all(isinstance(format, Format) for format in formats):
            raise FormatError(
                f"The formats of Mixed must be a list such as [sx.IQ4(), sx.Int8()], but are {self.formats!r}."
            )
        object.__setattr__(self, "formats", formats)
