"""Runs a function in real JAX processes that talk over gloo on this machine."""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent


@contextmanager
def reserved_port():
    """A loopback port for a server that starts later. Linux gives it to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # elsewhere the server could not bind it either
            holder.close()
        yield port


def run_processes(function, *arguments, processes=2, devices=2, timeout=240):
    """What `function(*arguments)` returns in each process, each with its own `devices` CPU devices.

    `devices` may be a count for each. `function` stands at the top of a module. Its arguments and result are
    JSON; paths become strings.
    If a process fails or time runs out, all are killed and the test fails with their output.
    """
    with reserved_port() as port, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workers = []
        for rank in range(processes):
            log = stack.enter_context(open(f"{folder}/{rank}.log", "w"))
            job = {
                "address": f"127.0.0.1:{port}",
                "processes": processes,
                "rank": rank,
                "result": f"{folder}/{rank}.json",
            }
            workers.append(
                start(
                    function,
                    *arguments,
                    devices=int(np.broadcast_to(devices, processes)[rank]),
                    job=job,
                    stdout=log,
                    stderr=log,
                )
            )
            stack.callback(_stop, workers[-1])
        deadline = time.monotonic() + timeout
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        logs = "\n".join(Path(f"{folder}/{rank}.log").read_text()[-6000:] for rank in range(processes))
        assert codes == [0] * processes, f"exit codes {codes}\n{logs}"
        return [json.loads(Path(f"{folder}/{rank}.json").read_text()) for rank in range(processes)]


def start(function, *arguments, devices, job=None, **streams):
    """A process that runs `function(*arguments)` on `devices` CPU devices. The caller must end it."""
    module = Path(function.__code__.co_filename).resolve().relative_to(ROOT.resolve()).with_suffix("")
    call = {"module": ".".join(module.parts), "name": function.__name__, "arguments": arguments}
    order = json.dumps({**call, "devices": devices, "job": job}, default=str)
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "tests.processes", order]
    return subprocess.Popen(
        command, cwd=ROOT, env=environment | {"JAX_PLATFORMS": "cpu"}, text=True, **streams
    )


def _stop(worker):
    worker.kill()
    worker.wait()


def _work(module, name, arguments, devices, job):
    import jax

    jax.config.update("jax_num_cpu_devices", devices)
    if job is not None and job["processes"] > 1:
        # Gloo hangs if one process reads a program from the cache while another compiles it.
        jax.config.update("jax_enable_compilation_cache", False)
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            job["address"],
            num_processes=job["processes"],
            process_id=job["rank"],
            coordinator_bind_address=job["address"],
            cluster_detection_method="deactivate",
        )
    result = getattr(importlib.import_module(module), name)(*arguments)
    if job is not None:
        Path(job["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    _work(**json.loads(sys.argv[1]))
