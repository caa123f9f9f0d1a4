"""The options that several commands take, and their output."""

import json
import math
import sys
from typing import Any

import click

from shardax.quant.formats import Affine, Format, Int4, Integer
from shardax.quant.named_formats import NAMED_FORMATS

_FORMATS: dict[str, Format] = {
    **{f"{bits}bit": Affine(bits, 64) for bits in (2, 3, 4, 5, 6, 8)},
    "int4": Int4(),
    "uint4": Integer(4, 128, symmetric=False),
    **NAMED_FORMATS,
}

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
revision = click.option("--revision", help="The branch, tag or commit of a Hub name.")
variant = click.option("--variant", help="Which of a folder's sets of weights, such as fp16 or Q4_K_M.")
ignore = click.option(
    "--ignore", metavar="GLOB", multiple=True, help="Leave out these keys, such as 'score.*'."
)
dtype = click.option("--dtype", type=click.Choice(["bfloat16", "float16", "float32"]), help="Cast to this.")
config = click.option("--config", metavar="FILE", help="A mesh-and-layout file, such as configs/fsdp.toml.")
quantize = click.option(
    "--quantize",
    type=click.Choice(list(_FORMATS)),
    callback=lambda context, option, name: _FORMATS.get(name),
    help="Quantize the weights. The bit widths are affine, in groups of 64; "
    "int4, and uint4 with its zero points, are in groups of 128.",
)


def model_options(
    config: str | None, devices: int | None, dtype: str | None, quantize: Format | None
) -> dict[str, Any]:
    """Returns the arguments that a config file gives, with those of the command line over them."""
    import shardax as sx

    options = {} if config is None else sx.read_config(config, devices)
    if dtype is not None:
        options["dtype"] = dtype
    if quantize is not None:
        options["quantize"] = quantize
    return options


def shows_progress() -> bool:
    """Returns whether to draw progress bars, which is only on a terminal."""
    return sys.stderr.isatty()


def print_json(value: object) -> None:
    """Prints `value` as valid JSON, with what JSON has no type for as text."""
    click.echo(json.dumps(_with_named_infinities(value), indent=2, default=str))


def _with_named_infinities(value: object) -> object:
    """Returns `value` with "inf", "-inf" and "nan" for the floats that JSON does not have."""
    if isinstance(value, dict):
        return {key: _with_named_infinities(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_named_infinities, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
