import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import hypothesis
import jax

jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--platform", choices=("cuda", "tpu"), help="run tests/device on this accelerator")


def pytest_configure(config):
    if platform := config.getoption("platform"):
        jax.config.update("jax_platforms", f"{platform},cpu")
