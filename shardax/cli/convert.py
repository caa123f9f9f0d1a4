"""`shardax convert`."""

import dataclasses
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
    from shardax.io.views.checkpoint import Checkpoint
    from shardax.nn.selection import Formats
    from shardax.planning.export_schemes import SchemeName

_FILE_SUFFIXES = (
    *SUFFIXES,
    *(".distcp", ".npy", ".pkl", ".pickle", ".ggml", ".onnx", ".h5", ".hdf5", ".keras", ".tflite", ".pb"),
    *(".pt2", ".pte", ".nemo", ".engine", ".mlmodel", ".mlpackage", ".zip", ".tar", ".gz"),
)


@dataclasses.dataclass(frozen=True)
class _Arguments:
    """The command's arguments and options, as click has parsed them."""

    source: str
    destination: str
    kind: str
    world: int | None
    rank: int | None
    save_id: str | None
    source_ranks: int | None
    ignore: tuple[str, ...]
    model_only: bool
    adapter_only: bool
    model_config: str | None
    force: bool
    dtype: str | None
    quantize: Format | None
    group_size: int | None
    bits: float | None
    calibration: str | None
    config: str | None
    scheme: "SchemeName | None"
    dequantize: bool
    revision: str | None
    variant: str | None

    @property
    def is_gguf(self) -> bool:
        """Whether the destination is a GGUF file."""
        return _suffix(self.destination) == ".gguf"

    @property
    def builds_model(self) -> bool:
        """Whether the conversion needs the model, and not only its tensors."""
        return self.is_gguf or self.calibration is not None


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
def command(**values: Any) -> None:
    """Write a checkpoint in another form, in bounded memory.

    \b
    Examples:
      shardax convert HuggingFaceTB/SmolLM2-135M-Instruct smol-4bit --quantize 4bit
      shardax convert HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --quantize iq4 --calibration book.txt
      shardax convert google/vit-base-patch16-224 vit-4bit --quantize 4bit --scheme compressed-tensors
      shardax convert records-of-8 records-of-3 --to records --world 3
    """
    args = _Arguments(**values)
    _check_rank_options(args)
    _check_packing_options(args)
    chosen_format = _adjusted(args)
    _check_model_options(args)
    _check_destination_name(args.destination, args.kind)
    # Each rank adds its own file to a folder of records, and the writer refuses to replace one.
    if not args.force and args.rank is None:
        _check_destination_is_free(args.destination)

    settings = _settings_in(args.config)
    dtype = args.dtype or settings.get("dtype")
    formats = chosen_format or settings.get("quantize")
    model_config = _json_in(args.model_config) if args.model_config else None
    checkpoint = sx.open(args.source, args.revision, variant=args.variant, config=model_config)
    if args.builds_model:
        _write_model(checkpoint, args, dtype, formats)
    else:
        _write_tensors(checkpoint, args, dtype, formats)


def _write_model(
    checkpoint: "Checkpoint", args: _Arguments, dtype: str | None, formats: "Formats | None"
) -> None:
    """Builds the checkpoint's model, calibrates it if that was asked for, and writes it."""
    from shardax.api.model_conversion import convert_model, mixed_for

    quantize = formats if args.bits is None else mixed_for(args.bits, args.destination, args.scheme)
    convert_model(
        checkpoint,
        args.destination,
        dtype=dtype,
        quantize=quantize,
        calibration=args.calibration,
        scheme=args.scheme,
        ignore=args.ignore,
        progress=options.shows_progress(),
    )
    click.echo(f"Wrote {args.destination}.")


def _write_tensors(
    checkpoint: "Checkpoint", args: _Arguments, dtype: str | None, formats: "Formats | None"
) -> None:
    """Writes the checkpoint's tensors one at a time, without building a model."""
    from shardax.api.conversion import convert

    only: Literal["model", "adapter"] | None = None
    if args.model_only:
        only = "model"
    elif args.adapter_only:
        only = "adapter"
    count = convert(
        checkpoint,
        args.destination,
        args.kind,
        dtype=dtype,
        quantize=None if args.dequantize else formats,
        dequantize=args.dequantize,
        scheme=args.scheme,
        ignore=args.ignore,
        only=only,
        source_ranks=args.source_ranks,
        overwrite=args.force,
        progress=options.shows_progress(),
        world=args.world,
        rank=args.rank,
        save_id=args.save_id,
    )
    click.echo(f"Wrote {count:,} entries to {args.destination}.")


def _check_rank_options(args: _Arguments) -> None:
    """Raises unless the options for rank records come with --to records, and that has its --world."""
    has_rank_options = any(option is not None for option in (args.world, args.rank, args.save_id))
    lacks_world = args.kind == "records" and args.world is None
    if lacks_world or (has_rank_options and args.kind != "records"):
        raise click.UsageError(
            "--to records needs --world, and nothing else takes --world, --rank or --save-id."
        )


def _check_packing_options(args: _Arguments) -> None:
    """Raises if the options that say how weights are packed contradict each other."""
    if args.quantize and args.dequantize:
        raise click.UsageError("Give --quantize or --dequantize, not both.")
    if args.scheme and args.dequantize:
        raise click.UsageError("Give --scheme or --dequantize, not both.")
    if args.scheme and args.kind != "safetensors":
        raise click.UsageError("Only safetensors have a --scheme.")
    if args.bits is not None and (args.quantize or args.calibration is None):
        raise click.UsageError("--bits takes the place of --quantize, and needs --calibration.")
    if args.calibration is not None and not (args.quantize or args.config) and args.bits is None:
        raise click.UsageError(
            "--calibration needs the formats to round to: give --quantize, --bits or --config."
        )


def _check_model_options(args: _Arguments) -> None:
    """Raises if an option does not go with a conversion of the model, or of its adapter alone."""
    needs_tensors = args.kind != "safetensors" or args.dequantize
    if (args.builds_model and needs_tensors) or (args.is_gguf and args.scheme):
        raise click.UsageError(
            "--calibration and GGUF take no --to and no --dequantize, and GGUF no --scheme."
        )
    if args.adapter_only and (args.model_only or args.builds_model):
        raise click.UsageError("--adapter-only takes no --model-only, no --calibration and no GGUF file.")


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


def _adjusted(args: _Arguments) -> Format | None:
    """Returns the format of --quantize in its group size. A bit width means the destination's own kind of integer."""
    format = args.quantize
    group_size = args.group_size
    if isinstance(format, Affine) and args.scheme == "compressed-tensors":
        format = {4: Int4(), 8: Int8()}.get(format.bits, format)
    if isinstance(format, Affine) and args.is_gguf and format.bits == 8:
        format = Integer(8, 32)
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
