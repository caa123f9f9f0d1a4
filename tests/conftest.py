import importlib.util
import os
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")

# Tests are mostly compiling, so all workers and the processes that they start share one cache.
# A program for an absent GPU cannot be read back from it.
if importlib.util.find_spec("jax_cuda13_plugin") is None:
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import hypothesis
import jax
import pytest
from hypothesis.internal.conjecture import providers

jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the literals of the modules imported so far, so examples would depend on the tests before.
providers._get_local_constants = lambda: providers._local_constants


def pytest_addoption(parser):
    parser.addoption("--platform", choices=("cuda", "tpu"), help="run tests/device on this accelerator")


def pytest_configure(config):
    if platform := config.getoption("platform"):
        jax.config.update("jax_platforms", f"{platform},cpu")


@pytest.hookimpl(tryfirst=True)  # before fixtures of any scope
def pytest_runtest_setup(item):
    """Tests of tiny models are nearly all compiling, so their machine code is not optimised."""
    folder = item.path.parent.name
    quick = {
        "calibration": True,
        "state": True,
        "training": item.path.name != "test_compiled.py",  # which looks at what the compiler does by default
        "models": not (item.get_closest_marker("slow") and item.path.name == "test_generation.py"),
        "device": not item.config.getoption("platform"),
    }.get(folder, False)
    # For the processes that they start.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(quick and folder in ("state", "training")))
    if quick != jax.config.read("jax_disable_most_optimizations"):
        jax.config.update("jax_disable_most_optimizations", quick)
        jax.clear_caches()  # they ignore this option, and the two kinds of code round differently
