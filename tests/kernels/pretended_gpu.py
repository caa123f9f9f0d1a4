"""A GPU for the checks before first use: their worker runs on the CPU, with kernels emulated and broken at will."""

import dataclasses
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardax.errors import BackendError
from shardax.kernels import grouped, mesh_product, slower
from shardax.kernels.attention import backends, cached, token_kernel
from shardax.kernels.experts import dense_experts
from shardax.kernels.mosaic import launcher
from shardax.kernels.problems import Device
from shardax.kernels.trust import cases, first_use
from shardax.kernels.trust.worker import Worker
from shardax.kernels.tuning import examination
from tests.kernels import emulated_cudnn

GPU = Device("gpu", 90, 2, "Pretended H100", index=0)
_run_kernel = launcher.run_kernel


def break_kernels(patch, fault):
    """Makes this process a worker on that GPU. Its kernels are "sound", or have another `fault`."""

    def run_kernel(kernel, operands, results, *, interpret):
        if fault == "crashes":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hangs":
            time.sleep(600)
        if fault in ("CUDA_ERROR_ILLEGAL_ADDRESS", "RESOURCE_EXHAUSTED"):
            raise RuntimeError(fault)
        if fault == "wrong":  # the last product on the tensor cores is left out
            before, _, after = kernel.text.rpartition("mma.sync")
            text = before.rpartition("\n")[0] + "\n" + after.partition("\n")[2] if before else kernel.text
            kernel = dataclasses.replace(kernel, text=text)
        return _run_kernel(kernel, operands, results, interpret=True)

    def experts(x, w, bounds):
        return dense_experts.batched_product(x, w, bounds + (fault == "wrong"))

    emulated_cudnn.install()
    patch(cases, "device_of", lambda: GPU)
    patch(cases, "_RUNS_ON_A_GPU", 2)
    patch(launcher, "run_kernel", run_kernel)
    patch(token_kernel, "run_kernel", run_kernel)
    patch(dense_experts, "on_hopper", experts)


class Machine:
    """Makes this process a job on that GPU.

    Attributes:
        fault: Of the kernels. "busy" is a GPU that admits no worker.
        compared: The cases whose kernel a worker has run.
    """

    def __init__(self, patch, fault="sound", *, in_processes=False, device=GPU):
        self.fault, self.compared = fault, []
        machine = self

        class Pretended(Worker):
            def __init__(self, seconds, config):
                super().__init__(seconds, {"jax_platforms": "cpu"})

            def call(self, function, *arguments):
                if machine.fault == "busy":
                    raise BackendError("RuntimeError: CUDA_ERROR_DEVICE_UNAVAILABLE")
                if function is cases.compare:
                    machine.compared.append(arguments[0])
                if not in_processes:
                    # A thread, like a process, is outside the caller's trace.
                    with pytest.MonkeyPatch.context() as within, ThreadPoolExecutor(1) as thread:
                        break_kernels(within.setattr, machine.fault)
                        return thread.submit(cases.in_this_process, function, *arguments).result()
                super().call(break_kernels, setattr, machine.fault)
                if function is cases.compare and machine.fault == "hangs":
                    self._seconds = 2
                return super().call(function, *arguments)

        for module in (mesh_product, grouped, cached, backends):
            patch(module, "device_of", lambda *_: device)
        patch(first_use, "Worker", Pretended)
        patch(examination, "Worker", Pretended)
        patch(examination, "device_of", lambda: device)
        self.restart()

    def restart(self):
        """Forgets all that a new job would not know."""
        first_use._agreed.cache_clear()
        first_use._checker.cache_clear()
        slower._announced.clear()
