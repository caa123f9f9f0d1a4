"""Checks every kernel on this GPU, sweeps the tile sizes of those that pass, and writes the table.

The kernels run in a process of their own, under a time limit. The command needs no network, and runs from
a checkout as it is. Set SHARDAX_KERNEL_TABLE to the file that it writes, and `matmul` uses it.
"""

import argparse
import dataclasses
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from shardax.errors import BackendError
from shardax.kernels.mosaic.limits import KERNELS
from shardax.kernels.problems import Device, Problem, device_of
from shardax.kernels.product_case import ProductCase
from shardax.kernels.table import VARIABLE, TableRow, write_table
from shardax.kernels.trust.cases import Case, check_case
from shardax.kernels.trust.first_use import LIMIT_SECONDS
from shardax.kernels.trust.worker import Worker
from shardax.kernels.tuning import sweep
from shardax.kernels.tuning.checks import ALL_CASES, PRODUCT_CASES
from shardax.quant.formats import FP8, MXFP4, NF4, NVFP4, Affine

_FORMATS = (Affine(4, 64), MXFP4(), FP8(128), NVFP4(), Affine(8, 64), NF4())
_WIDE = (8192, 28672)
_NARROW = (4096, 4096)
_ROWS = (1, 16, 1024, 4, 64, 256)  # those with published targets first, in case time runs out
_NARROW_OUTPUTS = 8192
_REHEARSED = Device("gpu", 90, cores=2)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status: 1 if a kernel failed, 2 if it could not start."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.out.is_dir() or not options.out.parent.is_dir():
        parser.error(f"--out must name a file in a folder that exists, not {options.out}.")
    if not 0 < options.limit <= 86400:
        parser.error(f"--limit must be between 0 and a day's seconds, not {options.limit}.")
    tuner = _Tuner(options.limit, time.monotonic() + 60 * options.minutes, options.dry)
    try:
        device = _REHEARSED if options.dry else tuner.worker.call(device_of)
        if device.architecture < 80:
            parser.error(
                f"tuning needs an NVIDIA sm80 or newer GPU, but JAX has {device}. Rehearse with --dry."
            )
        _say(f"{device.name or 'Dry run, so the times mean nothing'}; jax {jax.__version__}")
        cases = ALL_CASES
        if options.dry and not options.check_only:
            cases = PRODUCT_CASES[:3]  # one for each kernel
        if not tuner.check(cases):
            _say("No table was written: no GPU kernel passed.")
            return 1
        if options.check_only:
            return int(tuner.failed)
        return tuner.tune(device, options.out)
    except BackendError as error:
        parser.error(f"JAX could not start: {error}")
    finally:
        tuner.worker.stop()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m shardax.kernels.tune", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("kernel-table.json"), help="where to write the table"
    )
    parser.add_argument("--minutes", type=float, default=6.5, help="start no new sweep after this long")
    parser.add_argument(
        "--limit", type=float, default=LIMIT_SECONDS, help="the seconds that one check or timing may take"
    )
    parser.add_argument("--check-only", action="store_true", help="check the kernels and stop")
    parser.add_argument(
        "--dry", action="store_true", help="rehearse without a GPU, on tiny emulated problems"
    )
    return parser


class _Tuner:
    """One run of the command. `failed` says whether anything went wrong, and `broken` names the kernels that did."""

    def __init__(self, limit: float, deadline: float, dry: bool) -> None:
        self.worker = Worker(limit, {"jax_platforms": "cpu"} if dry else {})
        self.deadline = deadline
        self.dry = dry
        self.failed = False
        self.broken: set[str] = set()

    def check(self, cases: Sequence[Case]) -> bool:
        """Runs the cases and notes which kernels fail. Returns whether any GPU product passed."""
        passed = set()
        for case in cases:
            checked = check_case(case, self.worker.call, interpret=self.dry)
            _say(checked)
            self.failed |= checked.status in ("failed", "unchecked")
            if isinstance(case, ProductCase) and checked.status == "ok":
                passed.add(case.kernel)
            if isinstance(case, ProductCase) and checked.status == "failed":
                self.broken.add(case.kernel)
        return bool(passed.intersection(KERNELS) - self.broken)

    def tune(self, device: Device, out: Path) -> int:
        """Times the candidates for each problem, writes the winners to `out`, and returns the exit status."""
        winners: list[TableRow] = []
        for problem in _problems(device, dry=self.dry):
            if time.monotonic() > self.deadline:
                _say("Out of time: the other problems keep the built-in table.")
                break
            _say(f"{problem.format}, {problem.rows}×{problem.inputs}×{problem.outputs}")
            if timed := list(self._timings(problem)):
                seconds, entry = min(timed, key=lambda pair: pair[0])
                winners.append(_with_limits(entry, problem))
                winners.sort(key=lambda entry: entry.most_outputs is None)  # narrow entries must match first
                write_table(out, winners, device.name or None)  # now, so that a later crash loses nothing
                _say(f"  best: {entry.kernel}, {self._against_peers(problem, seconds)}")
        if winners:
            _say(f"Wrote {len(winners)} entries. To use them: export {VARIABLE}={out.resolve()}")
        return int(self.failed or not winners)

    def _timings(self, problem: Problem) -> Iterator[tuple[float, TableRow]]:
        """Yields the seconds and the table entry of each candidate that runs and gives the right result."""
        for choice, entry in sweep.candidates(problem, dry=self.dry).items():
            if choice.kernel in self.broken:
                continue
            try:
                seconds = self.worker.call(sweep.choice_seconds, problem, choice, self.dry)
            except BackendError as error:
                self.failed = True
                _say(f"  FAILED: {error}  {choice.kernel} {choice.tiles or ''}")
                continue
            _say(f"  {seconds * 1e6:9.1f} µs  {choice.kernel} {choice.tiles or ''}")
            yield seconds, entry

    def _against_peers(self, problem: Problem, seconds: float) -> str:
        """Returns in words how `seconds` compares with a copy, a dense product and PyTorch."""
        try:
            times = self.worker.call(sweep.baseline_seconds, problem, self.dry)
        except BackendError as error:
            return f"with nothing to compare: {error}"
        ratios = [
            f"{times.copy / seconds:.0%} of copy bandwidth",
            f"{times.dense / seconds:.2f}× the speed of dense bfloat16",
        ]
        rows_for_torch = _ROWS[:1] if self.dry else _ROWS[:2]
        if problem.format == _FORMATS[0] and problem.rows in rows_for_torch:
            torch_seconds = sweep.torch_seconds(problem, self.dry)
            if isinstance(torch_seconds, str):
                ratios.append(f"PyTorch: {torch_seconds}")
            else:
                ratios.append(f"{torch_seconds / seconds:.2f}× PyTorch's int4")
        return ", ".join(ratios)


def _problems(device: Device, *, dry: bool) -> Iterator[Problem]:
    """Yields the problems to time, the most important first."""
    combinations = itertools.product(_FORMATS, (_WIDE, _NARROW), _ROWS)
    if dry:
        combinations = itertools.product(_FORMATS[:1], [(128, 128)], (1, 16, 64))
    for format, (inputs, outputs), rows in combinations:
        yield Problem(rows, inputs, outputs, np.dtype(jnp.bfloat16), device, format, format.group_size or 0)


def _with_limits(entry: TableRow, problem: Problem) -> TableRow:
    """Returns `entry`, limited to the problems for which `problem` stands."""
    return dataclasses.replace(
        entry,
        least_rows=1 + max((rows for rows in _ROWS if rows < problem.rows), default=0),
        most_rows=None if problem.rows == max(_ROWS) else problem.rows,
        most_outputs=_NARROW_OUTPUTS if problem.outputs <= _NARROW_OUTPUTS else None,
    )


def _say(line: object) -> None:
    print(line, flush=True)


if __name__ == "__main__":
    sys.exit(main())
