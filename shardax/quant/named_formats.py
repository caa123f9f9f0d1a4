"""The formats that the command line and layout files know by a name alone."""

from shardax.quant.formats import FP8, MXFP4, NF4, NVFP4, Format, Int8
from shardax.quant.gguf_formats import IQ4

NAMED_FORMATS: dict[str, Format] = {
    "int8": Int8(),
    "fp8": FP8(),
    "iq4": IQ4(),
    "nf4": NF4(),
    "mxfp4": MXFP4(),
    "nvfp4": NVFP4(),
}
