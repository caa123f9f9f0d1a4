import jax
import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_compiles():
    """These tests compile many tiny programs, which optimised machine code would only delay."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # for the processes that they start
        before = jax.config.read("jax_disable_most_optimizations")
        jax.config.update("jax_disable_most_optimizations", True)
        yield
        jax.config.update("jax_disable_most_optimizations", before)
