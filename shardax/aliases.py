"""Names for the values that Python's types cannot describe."""

from typing import Any, TypeAlias

Tree: TypeAlias = Any
"""A pytree, an NNX module or Linen's variables."""

Parsed: TypeAlias = Any
"""A value read from JSON, TOML, msgpack or a pickle, whose type is not yet checked."""
