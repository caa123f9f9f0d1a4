"""`shardax doctor`."""

import collections
import platform
from importlib import metadata

import click

import shardax as sx
from shardax.cli import options


@click.command("doctor")
@options.as_json
def command(as_json: bool) -> None:
    """List versions and devices, and check every kernel that they run against float64. Exits with 1 if one fails.

    \b
    Example:
      shardax doctor
    """
    import jax

    packages = ("shardax", "jax", "jaxlib", "flax", "orbax-checkpoint")
    versions = {"python": platform.python_version()} | {name: metadata.version(name) for name in packages}
    devices = [device.device_kind for device in jax.devices()]
    if not as_json:
        click.echo(", ".join(f"{name} {version}" for name, version in versions.items()))
        click.echo(f"{len(devices)} device(s): {', '.join(sorted(set(devices)))}")
    checks, skipped = [], collections.Counter[str]()
    for checked in sx.kernels.check():
        checks.append(checked)
        if checked.status == "skipped":
            skipped[checked.detail] += 1
        elif not as_json:
            click.echo(checked)
    for reason, count in () if as_json else skipped.items():
        click.echo(f"skipped {count} cases: {reason}")
    counts = collections.Counter(checked.status for checked in checks)
    ran, failed = len(checks) - counts["skipped"], counts["failed"]
    verdict = (
        f"FAILED: {failed} of {ran} checks. Do not rely on the kernels that failed on this machine."
        if failed
        else f"OK: all {ran} checks that this machine can run passed."
    )
    if as_json:
        options.print_json(
            {
                "versions": versions,
                "devices": devices,
                "checks": [vars(checked) for checked in checks],
                "verdict": verdict,
            }
        )
    else:
        click.echo(verdict)
    click.get_current_context().exit(int(failed > 0))
