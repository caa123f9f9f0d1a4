"""Tests that compute on the default device: `python -m pytest tests/device --platform cuda -n 1`.

Without `--platform` they rehearse on the CPU, in smaller sizes. A hang in a driver ignores signals, so the time limit
ends the process, and with `-n 1` the next test gets a new one.
"""

from pathlib import Path

import jax
import pytest


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.timeout(240, method="thread"))


@pytest.fixture(autouse=True)
def platform(request):
    """JAX's name for the device."""
    asked = request.config.getoption("platform")
    assert jax.devices(asked) == jax.devices()  # JAX passes over CUDA in silence if it sees no GPU
    return jax.default_backend()
