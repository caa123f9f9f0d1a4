"""Arrays that lie in the host's memory, and their way to their devices and back."""

import jax

HOST = "pinned_host"
"""The `memory_kind` of a sharding in host memory."""


def is_on_host(array: object) -> bool:
    """Returns whether a real, abstract or traced JAX array lies in host memory."""
    if isinstance(array, jax.core.Tracer):
        return jax.typeof(array).memory_space == jax.memory.Space.Host
    return getattr(getattr(array, "sharding", None), "memory_kind", None) == HOST


def on_host(array: jax.Array) -> jax.Array:
    """Returns `array` in host memory, split as it is."""
    return array if is_on_host(array) else jax.device_put(array, jax.memory.Space.Host)


def on_device(array: jax.Array) -> jax.Array:
    """Returns `array` in its devices' own memory."""
    return jax.device_put(array, jax.memory.Space.Device) if is_on_host(array) else array
