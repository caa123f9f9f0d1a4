"""`shardax convert`."""

import os
from typing import TYPE_CHECKING, Any, Literal

import click

import shardax as sx
from shardax.aliases import Parsed
from shardax.cli import options
from shardax.io.files.folder import Folder
from shardax.io.files.locations import locate
from shardax.io.files.switch import PREFIX
from shardax.io.formats.weight_names import SUFFIXES
from shardax.limits import MAX_DEVICES
from shardax.quant.formats import Affine, Format, Int4, Int8, Integer

if TYPE_CHECKING:
    from shardax.planning.export_schemes import SchemeName

_FILE_SUFFIXES = (
    *SUFFIXES,
    *(".distcp", ".npy", ".pkl", ".pickle", ".ggml", ".onnx", ".h5", ".hdf5", ".keras", ".tflite", ".pb"),
    *(".pt2", ".pte", ".nemo", ".engine", ".mlmodel", ".mlpackage", ".zip", ".tar", ".gz"),
)


@click.command("convert")
@click.argument("source")
@click.argument("destination", type=click.Path())
@click.option(
    "--to",
    "kind",
    type=click.Choice(["safetensors", "orbax", "records"]),
    default="safetensors",
    show_default=True,
)
@click.option("--world", type=click.IntRange(1, MAX_DEVICES), help="For records: the number of ranks.")
@click.option("--rank", type=click.IntRange(0), help="For records: write only this rank's file.")
@click.option("--save-id", help="For records: the name that all ranks of the save share.")
@click.option(
    "--source-ranks",
    type=click.IntRange(1, MAX_DEVICES),
    help="How many ranks wrote SOURCE, if it is a distributed checkpoint in safetensors.",
)
@options.ignore
@click.option(
    "--model-only", is_flag=True, help="Of a training run, write just the model, as transformers names it."
)
@click.option(
    "--adapter-only", is_flag=True, help="Of a training run, write just the adapter, as PEFT saves it."
)
@click.option("--model-config", metavar="FILE", help="The model's config.json, if the trainer saved none.")
@click.option("--force", is_flag=True, help="Replace a checkpoint that is in DESTINATION.")
@options.dtype
@options.quantize
@click.option("--group-size", type=click.IntRange(1), help="With --quantize: the inputs that share a scale.")
@click.option(
    "--bits", type=float, help="In place of --quantize: choose each layer's format to meet this size."
)
@click.option(
    "--calibration",
    metavar="FILE",
    help="Correct the rounding of a language model on this text, or with 'self' on text that it writes.",
)
@click.option("--config", metavar="FILE", help="A layout file, for its [quantize] table and dtype.")
@click.option(
    "--scheme",
    type=click.Choice(["compressed-tensors", "mlx"]),
    help="How packed weights are stored: for transformers and vLLM, or for MLX.",
)
@click.option("--dequantize", is_flag=True, help="Write packed weights dense.")
@options.revision
@options.variant
def command(
    source: str,
    destination: str,
    kind: str,
    world: int | None,
    rank: int | None,
    save_id: str | None,
    source_ranks: int | None,
    ignore: tuple[str, ...],
    model_only: bool,
    adapter_only: bool,
    model_config: str | None,
    force: bool,
    dtype: str | None,
    quantize: Format | None,
    group_size: int | None,
    bits: float | None,
    calibration: str | None,
    config: str | None,
    scheme: "SchemeName | None",
    dequantize: bool,
    revision: str | None,
    variant: str | None,
) -> None:
    """Write a checkpoint in another form, in bounded memory.

    \b
    Examples:
      shardax convert HuggingFaceTB/SmolLM2-135M-Instruct smol-4bit --quantize 4bit
      shardax convert HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --quantize iq4 --calibration book.txt
      shardax convert google/vit-base-patch16-224 vit-4bit --quantize 4bit --scheme compressed-tensors
      shardax convert records-of-8 records-of-3 --to records --world 3
    """
    is_gguf = _suffix(destination) == ".gguf"
    through_model = is_gguf or calibration is not None
    _check_rank_options(kind, world, rank, save_id)
    if (quantize or scheme) and dequantize:
        raise click.UsageError(f"Give --{'quantize' if quantize else 'scheme'} or --dequantize, not both.")
    if scheme and kind != "safetensors":
        raise click.UsageError("Only safetensors have a --scheme.")
    if bits is not None and (quantize or calibration is None):
        raise click.UsageError("--bits takes the place of --quantize, and needs --calibration.")
    formats = _adjusted(quantize, group_size, scheme)
    if through_model and (kind != "safetensors" or dequantize or (is_gguf and scheme)):
        raise click.UsageError(
            "--calibration and GGUF take no --to and no --dequantize, and GGUF no --scheme."
        )
    if adapter_only and (model_only or through_model):
        raise click.UsageError("--adapter-only takes no --model-only, no --calibration and no GGUF file.")
    _check_destination_name(destination, kind)
    # Each rank adds its own file to a folder of records, and the writer refuses to replace one.
    if not force and rank is None:
        _check_destination_is_free(destination)

    from shardax.api.conversion import convert

    settings = _settings_in(config)
    dtype = dtype or settings.get("dtype")
    formats = formats or settings.get("quantize")
    config_json = _json_in(model_config) if model_config else None
    checkpoint = sx.open(source, revision, variant=variant, config=config_json)
    if through_model:
        from shardax.api.model_conversion import convert_model, mixed_for

        convert_model(
            checkpoint,
            destination,
            dtype=dtype,
            quantize=formats if bits is None else mixed_for(bits, destination, scheme),
            calibration=calibration,
            scheme=scheme,
            ignore=ignore,
            progress=options.shows_progress(),
        )
        click.echo(f"Wrote {destination}.")
        return

    only: Literal["model", "adapter"] | None = None
    if model_only:
        only = "model"
    elif adapter_only:
        only = "adapter"
    count = convert(
        checkpoint,
        destination,
        kind,
        dtype=dtype,
        quantize=None if dequantize else formats,
        dequantize=dequantize,
        scheme=scheme,
        ignore=ignore,
        only=only,
        source_ranks=source_ranks,
        overwrite=force,
        progress=options.shows_progress(),
        world=world,
        rank=rank,
        save_id=save_id,
    )
    click.echo(f"Wrote {count:,} entries to {destination}.")


def _check_rank_options(kind: str, world: int | None, rank: int | None, save_id: str | None) -> None:
    lacks_world = kind == "records" and world is None
    has_spare_options = kind != "records" and (world, rank, save_id) != (None, None, None)
    if lacks_world or has_spare_options:
        raise click.UsageError(
            "--to records needs --world, and nothing else takes --world, --rank or --save-id."
        )


def _suffix(destination: str) -> str:
    return os.path.splitext(destination.rstrip("/"))[1].lower()


def _check_destination_name(destination: str, kind: str) -> None:
    """Raises if the result is a folder, but `destination` is a file or is named like one."""
    suffix = _suffix(destination)
    if suffix == ".gguf":
        return
    if os.path.isfile(destination):
        raise click.UsageError(f"{destination} is a file, but a folder is needed.")
    # Folders of Orbax are often called .ckpt too.
    is_file_name = suffix in _FILE_SUFFIXES and (suffix, kind) != (".ckpt", "orbax")
    if is_file_name and not os.path.isdir(destination):
        raise click.UsageError(
            f"{destination} is named like a {suffix} file, but convert writes only .gguf files, and folders of "
            "safetensors, Orbax or rank records. Leave the suffix out."
        )


def _check_destination_is_free(destination: str) -> None:
    found = locate(destination)
    if found and (_suffix(destination) == ".gguf" or _has_files(found[0])):
        raise click.UsageError(f"{destination} is not empty. Pass --force to replace the checkpoint in it.")


def _settings_in(config: str | None) -> dict[str, Any]:
    """Returns what the layout file of --config gives, without building its mesh."""
    from shardax.api.layout_files import read_settings

    if config is None:
        return {}
    settings = read_settings(config, lambda sizes: None)
    if settings["quantize"] is None and settings["dtype"] is None:
        raise click.UsageError(
            f"{config} has no [quantize] table and no dtype, which are all that convert takes."
        )
    return settings


def _adjusted(format: Format | None, group_size: int | None, scheme: str | None) -> Format | None:
    """Returns the format of --quantize in this group size. A bit width means the scheme's own kind of integer."""
    if isinstance(format, Affine) and scheme == "compressed-tensors":
        format = {4: Int4(), 8: Int8()}.get(format.bits, format)
    if group_size is None:
        return format
    if not isinstance(format, Affine | Integer):
        raise click.UsageError("--group-size goes with --quantize and a bit width, int4 or int8.")
    if isinstance(format, Int4):
        return Int4(group_size)
    if isinstance(format, Affine):
        return Affine(format.bits, group_size)
    return Integer(format.bits, group_size, format.symmetric)


def _json_in(path: str) -> dict[str, Parsed]:
    folder, name = locate(path) or (None, None)
    if folder is None or name is None:
        raise click.UsageError(f"--model-config takes a config.json, but {path} is no file.")
    return folder.json(name)


def _has_files(folder: Folder) -> bool:
    """Returns whether it holds more than what a killed writer left."""
    return any(not name.startswith(PREFIX) for names in folder.listed() for name in names)
