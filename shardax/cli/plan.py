"""`shardax plan`."""

from typing import TYPE_CHECKING, Any

import click

import shardax as sx
from shardax.cli import options
from shardax.display.figure import in_units
from shardax.errors import ConfigError
from shardax.limits import MAX_DEVICES
from shardax.quant.formats import Format

if TYPE_CHECKING:
    from shardax.planning.costs import Host


@click.command("plan")
@click.argument("source")
@click.option(
    "--devices",
    type=click.IntRange(1, MAX_DEVICES),
    required=True,
    help="How many devices to plan for. None need exist.",
)
@click.option(
    "--devices-per-host", type=click.IntRange(1, MAX_DEVICES), help="Also report what each host reads."
)
@click.option(
    "--tensors", is_flag=True, help="Plan the stored tensors as they are, for a model that is not built in."
)
@options.config
@options.dtype
@options.quantize
@options.ignore
@options.revision
@options.variant
@options.as_json
def command(
    source: str,
    devices: int,
    devices_per_host: int | None,
    tensors: bool,
    config: str | None,
    dtype: str | None,
    quantize: Format | None,
    ignore: tuple[str, ...],
    revision: str | None,
    variant: str | None,
    as_json: bool,
) -> None:
    """Show what each device would hold, from headers alone. The default layout is flat shards.

    SOURCE may also be a config.json.

    \b
    Example:
      shardax plan HuggingFaceTB/SmolLM2-135M-Instruct --devices 256 --devices-per-host 8
    """
    import jax

    chosen = options.model_options(config, devices, dtype, quantize)
    if chosen.get("mesh") is None:
        chosen |= {"mesh": jax.sharding.AbstractMesh((devices,), ("fsdp",)), "layouts": sx.Flat("fsdp")}
    if source.lower().endswith(".json") and ".index." not in source:
        checkpoint = _headers_for_config(source, revision, quantizes=chosen.get("quantize") is not None)
    else:
        checkpoint = sx.open(source, revision, variant=variant)
    if tensors or not _names_its_model(checkpoint):
        plan = _plan_of_tensors(checkpoint, ignore, chosen)
    else:
        try:
            plan = sx.models.plan(checkpoint, ignore=ignore, **chosen)
        except ConfigError as error:
            raise ConfigError(f"{error} To plan the stored tensors as they are, pass --tensors.") from None
    hosts = plan.hosts(devices_per_host) if devices_per_host else []
    if as_json:
        _print_json(plan, hosts)
    else:
        _print_text(plan, hosts)


def _headers_for_config(source: str, revision: str | None, quantizes: bool) -> "sx.Checkpoint":
    from shardax.models.blank_headers import headers_of
    from shardax.sizing.jobs import model_source

    model = sx.models.abstract(model_source(source, revision, quantizes=quantizes))
    return headers_of(model)


def _names_its_model(checkpoint: "sx.Checkpoint") -> bool:
    from shardax.models.families.gguf_models import is_gguf_model

    return checkpoint.config is not None or is_gguf_model(checkpoint)


def _plan_of_tensors(
    checkpoint: "sx.Checkpoint", ignore: tuple[str, ...], chosen: dict[str, Any]
) -> "sx.Plan":
    """Returns the plan of a tree that has the checkpoint's own keys and shapes."""
    import jax

    from shardax.planning.conversions import converted, without

    checkpoint = without(checkpoint, ignore)
    formats = chosen.pop("quantize", None)
    if formats is not None:  # as `convert` does, for matrices that are [out, in]
        checkpoint = checkpoint._with_views(converted(checkpoint, None, formats))
    like = {key: jax.ShapeDtypeStruct(view.shape, view.dtype) for key, view in checkpoint.items()}
    return sx.plan(like, checkpoint, **chosen)


def _print_text(plan: "sx.Plan", hosts: "list[Host]") -> None:
    click.echo(sx.show(plan).text)
    if hosts:
        needed = in_units(max(host.needed for host in hosts))
        fetched = in_units(max(host.fetched for host in hosts))
        click.echo(
            f"Each of {len(hosts)} host(s) needs at most {needed} of the checkpoint, and fetches {fetched}."
        )


def _print_json(plan: "sx.Plan", hosts: "list[Host]") -> None:
    fields = ("shape", "dtype", "format", "layout", "keys", "steps", "uncut", "lossy")
    parameters = {}
    for path, entry in plan.items():
        parameters[path] = {name: getattr(entry, name) for name in fields}
    options.print_json(
        {
            "device_bytes": plan.device_bytes,
            "padding_bytes": plan.padding_bytes,
            "hosts": [vars(host) for host in hosts],
            "ignored": plan.ignored,
            "parameters": parameters,
        }
    )
