import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """These models are tiny, so compiling is nearly all of a test. Slow generation tests stay optimised."""
    before = jax.config.read("jax_disable_most_optimizations")
    optimised = request.node.get_closest_marker("slow") and request.path.name == "test_generation.py"
    jax.config.update("jax_disable_most_optimizations", not optimised)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
