"""The checks of `shardax doctor`. Only their worker opens the GPU, so they also run where it admits one process."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import jax

from shardax.kernels.problems import Device, device_of
from shardax.kernels.trust.cases import Case, Checked, check_case
from shardax.kernels.trust.first_use import LIMIT_SECONDS
from shardax.kernels.trust.records import Records, installed_versions, key_of
from shardax.kernels.trust.worker import Worker
from shardax.kernels.tuning.checks import ALL_CASES, case_of


class Examination:
    """The checks of this machine's default device.

    Attributes:
        devices: The kind of each device.
        versions: The versions of the software under which a GPU's results are stored.
        folder: Where the results are stored, or None without a GPU.
    """

    def __init__(self) -> None:
        self._worker = Worker(LIMIT_SECONDS, {})
        device, self.devices, versions = self._worker.call(_describe_machine)
        self._records = None if device.index is None else Records(device, versions)
        self.versions = versions if self._records else {}
        self.folder: Path | None = self._records.folder if self._records else None

    def checks(self) -> Iterator[Checked]:
        """Runs the hard cases. Then yields what jobs have checked, and runs again what did not pass for them."""
        earlier = dict(self._records.all()) if self._records else {}
        for case in ALL_CASES:
            earlier.pop(key_of(case), None)
            yield self._check(case)
        for record in earlier.values():
            if record.checked.status == "ok":
                yield dataclasses.replace(
                    record.checked, detail=f"{record.checked.detail}, before a job used it"
                )
            else:
                yield self._check(case_of(record))

    def close(self) -> None:
        """Ends the worker."""
        self._worker.stop()

    def _check(self, case: Case) -> Checked:
        checked = check_case(case, self._worker.call)
        if self._records and checked.status in ("ok", "failed"):
            self._records.add(case, checked)
        return checked


def _describe_machine() -> tuple[Device, list[str], dict[str, str]]:
    return device_of(), [device.device_kind for device in jax.devices()], installed_versions()
