"""`shardax plan`."""

import click

import shardax as sx
from shardax.cli import options
from shardax.display.figure import in_units
from shardax.errors import ConfigError
from shardax.limits import MAX_DEVICES
from shardax.quant.formats import Format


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

    from shardax.api.conversion import without
    from shardax.models.blank_headers import headers_of
    from shardax.models.families.gguf_models import is_gguf_model
    from shardax.planning.conversions import converted
    from shardax.sizing.jobs import model_source

    chosen = options.model_options(config, devices, dtype, quantize)
    if chosen.get("mesh") is None:
        chosen |= {"mesh": jax.sharding.AbstractMesh((devices,), ("fsdp",)), "layouts": sx.Flat("fsdp")}
    if source.lower().endswith(".json") and ".index." not in source:
        described = model_source(source, revision, quantizes=chosen.get("quantize") is not None)
        checkpoint = headers_of(sx.models.abstract(described))
    else:
        checkpoint = sx.open(source, revision, variant=variant)
    if tensors or not (checkpoint.config is not None or is_gguf_model(checkpoint)):
        checkpoint = without(checkpoint, ignore)
        if chosen.get("quantize") is not None:  # as `convert` does, for matrices that are [out, in]
            checkpoint = checkpoint._with_views(converted(checkpoint, None, chosen.pop("quantize")))
        like = {key: jax.ShapeDtypeStruct(view.shape, view.dtype) for key, view in checkpoint.items()}
        plan = sx.plan(like, checkpoint, **chosen)
    else:
        try:
            plan = sx.models.plan(checkpoint, ignore=ignore, **chosen)
        except ConfigError as error:
            raise ConfigError(f"{error} To plan the stored tensors as they are, pass --tensors.") from None
    hosts = plan.hosts(devices_per_host) if devices_per_host else []
    if not as_json:
        click.echo(sx.show(plan).text)
        if hosts:
            needed, fetched = (
                in_units(max(getattr(host, name) for host in hosts)) for name in ("needed", "fetched")
            )
            click.echo(
                f"Each of {len(hosts)} host(s) needs at most {needed} of the checkpoint, and fetches {fetched}."
            )
        return
    fields = ("shape", "dtype", "format", "layout", "keys", "steps", "uncut", "lossy")
    options.print_json(
        {
            "device_bytes": plan.device_bytes,
            "padding_bytes": plan.padding_bytes,
            "hosts": [vars(host) for host in hosts],
            "ignored": plan.ignored,
            "parameters": {
                path: {name: getattr(entry, name) for name in fields} for path, entry in plan.items()
            },
        }
    )
