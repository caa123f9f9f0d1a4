import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """These models are tiny, so compiling is nearly all of a test. The slow ones run optimised programs."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("slow"))
    yield
    jax.config.update("jax_disable_most_optimizations", before)
