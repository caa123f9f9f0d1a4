"""Checking a kernel before its first use on a GPU.

The check runs in a `Worker` on the job's own GPU, so it works under any trace, and a kernel that crashes or
hangs takes only that process with it. One failure rules the kernel out for all its cases.
"""

import atexit
import concurrent.futures
import functools
import threading

import jax

from shardax.kernels.problems import Device
from shardax.kernels.trust.agreement import first_obstacle
from shardax.kernels.trust.cases import Case, Checked, check_case, in_this_process
from shardax.kernels.trust.records import Records, installed_versions, key_of
from shardax.kernels.trust.worker import Worker

LIMIT_SECONDS = 120
"""How long a kernel may take to compile and run before it counts as hanging."""

_IDLE_SECONDS = 5  # after which the worker ends, so that the step has the GPU to itself
_lock = threading.RLock()


def first_use_obstacle(case: Case, device: Device) -> str | None:
    """Returns why the kernel of `case` must not be used on `device`, or None once it has matched XLA there.

    Nothing can run on an absent GPU, so a step that is compiled for one keeps its kernels.
    """
    if device.index is None:
        return None
    with _lock:
        return _agreed(case, device)


def check_status(device: Device) -> str:
    """Returns what is known, in words, of a kernel for which `first_use_obstacle` has found nothing."""
    if device.index is None:
        return "no such GPU is here to check it on"
    return f"it has matched XLA on this {device.name}"


@functools.cache
def _agreed(case: Case, device: Device) -> str | None:
    """Checks `case` on this process's GPU, and returns an obstacle if any process has found one."""
    own = _checker(device.alone).obstacle(case)
    return first_obstacle(f"{key_of(case)}-{device.processes}", own, device.processes)


@functools.cache
def _checker(device: Device) -> "_Checker":
    return _Checker(device)


class _Checker:
    """The checks of one GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._records = Records(device, installed_versions())
        self._worker = Worker(
            LIMIT_SECONDS, {"jax_platforms": "cuda,cpu", "jax_cuda_visible_devices": str(device.index)}
        )
        self._idle = threading.Timer(_IDLE_SECONDS, self._stop)
        self._blocker: str | None = None  # what has kept a check from running
        atexit.register(self._worker.stop)

    def obstacle(self, case: Case) -> str | None:
        """Returns why the kernel of `case` must not be used, after checking it if no record tells."""
        record = self._records.all().get(key_of(case))
        has_passed = record is not None and record.checked.status == "ok"
        if not has_passed and self._failure(case) is None:
            self._records.add(case, self._check(case))
        if failure := self._failure(case):
            return (
                f"{case.subject} failed its check on this {self._device.name} ({failure.case}: {failure.detail}). "
                "Please report that to shardax's maintainers, with the output of `shardax doctor --json`"
            )
        if self._records.all()[key_of(case)].checked.status == "ok":
            return None
        return (
            f"the kernels could not be checked beside this job ({self._blocker}). Run `shardax doctor` "
            "while the GPU is free, and later jobs will use those that pass"
        )

    def _failure(self, case: Case) -> Checked | None:
        """Returns a failed check of the same kernel, on this case or on any other."""
        for record in self._records.all().values():
            if record.subject == case.subject and record.checked.status == "failed":
                return record.checked
        return None

    def _check(self, case: Case) -> Checked:
        """Checks `case` in the worker. If that cannot run, a vendor's kernel is checked in this process."""
        checked = Checked(str(case), "unchecked", self._blocker) if self._blocker else self._in_worker(case)
        if checked.status not in ("ok", "failed"):
            # A GPU in exclusive mode admits no second process, and a small one may have no memory for it.
            self._blocker = checked.detail
            checked = Checked(str(case), "unchecked", checked.detail)
        if checked.status == "unchecked" and not case.is_ours:
            with concurrent.futures.ThreadPoolExecutor(1) as thread:  # which is outside the caller's trace
                return thread.submit(self._in_this_process, case).result()
        return checked

    def _in_worker(self, case: Case) -> Checked:
        self._idle.cancel()
        try:
            return check_case(case, self._worker.call)
        finally:
            self._idle = threading.Timer(_IDLE_SECONDS, self._stop)
            self._idle.daemon = True
            self._idle.start()

    def _in_this_process(self, case: Case) -> Checked:
        gpus = jax.local_devices(backend=self._device.platform)
        own_gpu = next(gpu for gpu in gpus if gpu.local_hardware_id == self._device.index)
        with jax.default_device(own_gpu):
            return check_case(case, in_this_process)

    def _stop(self) -> None:
        with _lock:
            if threading.current_thread() is self._idle:  # else another check has run since
                self._worker.stop()
