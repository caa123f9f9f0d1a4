"""llama.cpp's table of sixteen unevenly spaced levels."""

import dataclasses

from shardax.quant.formats import Format


@dataclasses.dataclass(frozen=True)
class IQ4(Format):
    """`w = table[q] * scales` in groups of 32, as in GGUF's IQ4_NL and IQ4_XS."""

    bits = 4
    group_size = 32
    stored_name = "iq4"
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
