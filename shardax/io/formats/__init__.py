"""The file formats. Each turns its files into views."""

import shardax.quant.gguf_formats  # noqa: F401  (a stored format is found by its name once its class is defined)
