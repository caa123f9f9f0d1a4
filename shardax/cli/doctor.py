"""`shardax doctor`."""

import collections
import contextlib
import dataclasses
import platform
from importlib import metadata

import click

from shardax.cli import options


@click.command("doctor")
@options.as_json
def command(as_json: bool) -> None:
    """List versions and devices, and check every kernel that they run against XLA. Exits with 1 if one fails.

    It also lists the checks that jobs have made on this kind of GPU, and repeats those that did not pass.

    \b
    Example:
      shardax doctor
    """
    from shardax.kernels.tuning.examination import Examination

    def say(line: object) -> None:
        if not as_json:
            click.echo(line)

    packages = ("shardax", "jax", "jaxlib", "flax", "orbax-checkpoint")
    versions = {"python": platform.python_version()} | {name: metadata.version(name) for name in packages}
    checks = []
    with contextlib.closing(Examination()) as examination:
        versions |= examination.versions
        say(", ".join(f"{name} {version}" for name, version in versions.items()))
        say(f"{len(examination.devices)} device(s): {', '.join(sorted(set(examination.devices)))}")
        for checked in examination.checks():
            checks.append(checked)
            if checked.status != "skipped":
                say(checked)
    skipped = collections.Counter(checked.detail for checked in checks if checked.status == "skipped")
    for reason, count in skipped.items():
        say(f"skipped {count} cases: {reason}")
    if examination.folder:
        say(f"The results are kept in {examination.folder}")

    ran = len(checks) - skipped.total()
    failed = sum(checked.status in ("failed", "unchecked") for checked in checks)
    verdict = f"OK: all {ran} checks that this machine can run passed."
    if failed:
        verdict = (
            f"FAILED: {failed} of {ran} checks. Jobs take XLA in place of a GPU kernel that has not passed."
        )
    say(verdict)
    if as_json:
        found = [dataclasses.asdict(checked) for checked in checks]
        options.print_json(
            {"versions": versions, "devices": examination.devices, "checks": found, "verdict": verdict}
        )
    click.get_current_context().exit(1 if failed else 0)
