"""Checks every kernel on this GPU, sweeps its tile sizes beside the peers, and writes the table.

It needs no network. Set SHARDAX_KERNEL_TABLE to the file that it writes, and `matmul` uses it.
"""

import argparse
import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from shardax.kernels.problems import Device, Problem, device_of
from shardax.kernels.table import VARIABLE, TableRow, write_table
from shardax.kernels.tuning.checks import CASES, check_case
from shardax.kernels.tuning.sweep import Sweep, copy_bandwidth
from shardax.quant.formats import MXFP4, Affine

_FORMATS = (Affine(4, 64), MXFP4(), Affine(8, 64))
_WIDE, _NARROW = (8192, 28672), (4096, 4096)
_ROWS = (1, 16, 1024, 4, 64, 256)  # those with published targets first, in case time runs out
_NARROW_OUTPUTS = 8192


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status: 1 if a kernel failed, 2 if it could not start."""
    parser = argparse.ArgumentParser(prog="python -m shardax.kernels.tune", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("kernel-table.json"), help="where to write the table"
    )
    parser.add_argument("--minutes", type=float, default=6.5, help="start no new sweep after this long")
    parser.add_argument("--check-only", action="store_true", help="check the kernels and stop")
    parser.add_argument(
        "--dry", action="store_true", help="rehearse without a GPU, on tiny interpreted problems"
    )
    options = parser.parse_args(arguments)
    deadline, dry = time.monotonic() + 60 * options.minutes, options.dry
    device = Device("gpu", 90, cores=2) if dry else device_of()
    if device.architecture < 80:
        parser.error(f"tuning needs an NVIDIA sm80 or newer GPU, but JAX has {device}. Rehearse with --dry.")
    if options.out.is_dir() or not options.out.parent.is_dir():
        parser.error(f"--out must name a file in a folder that exists, not {options.out}.")
    name = None if dry else jax.local_devices()[0].device_kind
    _say(f"{name or 'Dry run, so the times mean nothing'}; jax {jax.__version__}")

    statuses = []
    for case in CASES[:2] if dry and not options.check_only else CASES:
        result = check_case(case, interpret=dry)
        statuses.append(result.status if case.tiles or result.status == "failed" else "skipped")
        _say(result)
    if "failed" in statuses or "ok" not in statuses:
        _say(
            "No table was written: "
            + ("a kernel failed." if "failed" in statuses else "no GPU kernel can run.")
        )
        return 1
    return 0 if options.check_only else _tune(device, name, options.out, deadline, dry=dry)


def _tune(device: Device, name: str | None, out: Path, deadline: float, *, dry: bool) -> int:
    bandwidth, failed = copy_bandwidth(dry=dry), False
    _say(f"Copy bandwidth {bandwidth / 1e12:.2f} TB/s")
    winners: list[TableRow] = []
    for problem in _problems(device, dry=dry):
        if time.monotonic() > deadline:
            _say("Out of time: the other problems keep the built-in table.")
            break
        _say(f"{problem.format}, {problem.rows}×{problem.inputs}×{problem.outputs}")
        sweep, timed = Sweep(problem, dry=dry), []
        for trial in sweep.trials():
            outcome = (
                f"FAILED: {trial.failure}" if trial.seconds is None else f"{trial.seconds * 1e6:9.1f} µs"
            )
            _say(f"  {outcome}  {trial.choice.kernel} {trial.choice.tiles or ''}")
            failed |= trial.seconds is None
            timed += [] if trial.seconds is None else [(trial.seconds, trial.entry)]
        if timed:
            seconds, entry = min(timed, key=lambda pair: pair[0])
            _say(f"  best: {entry.kernel}, {_against_peers(sweep, seconds, bandwidth)}")
            winners.append(_with_limits(entry, problem))
            winners.sort(key=lambda entry: entry.most_outputs is None)
            write_table(out, winners, name)  # now, so that a later crash loses nothing
    if winners:
        _say(f"Wrote {len(winners)} entries. To use them: export {VARIABLE}={out.resolve()}")
    return int(failed or not winners)


def _problems(device: Device, *, dry: bool) -> Iterator[Problem]:
    for format in _FORMATS[:1] if dry else _FORMATS:
        for inputs, outputs in [(128, 128)] if dry else (_WIDE, _NARROW):
            for rows in _ROWS[:2] if dry else _ROWS:
                yield Problem(
                    rows, inputs, outputs, np.dtype(jnp.bfloat16), device, format, format.group_size or 0
                )


def _with_limits(entry: TableRow, problem: Problem) -> TableRow:
    return dataclasses.replace(
        entry,
        least_rows=1 + max((rows for rows in _ROWS if rows < problem.rows), default=0),
        most_rows=None if problem.rows == max(_ROWS) else problem.rows,
        most_outputs=_NARROW_OUTPUTS if problem.outputs <= _NARROW_OUTPUTS else None,
    )


def _against_peers(sweep: Sweep, seconds: float, bandwidth: float) -> str:
    ratios = [
        f"{sweep.w.nbytes / seconds / bandwidth:.0%} of copy bandwidth",
        f"{sweep.dense_seconds() / seconds:.2f}× the speed of dense bfloat16",
    ]
    problem = sweep.problem
    if problem.format == _FORMATS[0] and problem.rows in _ROWS[: 1 if sweep.dry else 2]:
        theirs = sweep.torch_seconds()
        ratios.append(
            f"PyTorch: {theirs}" if isinstance(theirs, str) else f"{theirs / seconds:.2f}× PyTorch's int4"
        )
    return ", ".join(ratios)


def _say(line: object) -> None:
    print(line, flush=True)


if __name__ == "__main__":
    if "--dry" in sys.argv:  # XLA starts a thread for each device, and the interpreter needs four
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
    sys.exit(main())
