"""The checked options of `value_and_grad` and `evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from shardax.errors import TrainingError

BatchSpec: TypeAlias = PartitionSpec | Sequence[PartitionSpec]


@dataclass(frozen=True)
class Options:
    """The options that `value_and_grad` describes. Without `differentiate`, no gradient is taken."""

    wrt: nnx.filterlib.Filter
    batch_spec: BatchSpec | None
    gather_dtype: DTypeLike | None
    microbatches: int
    whole_batch: bool
    differentiate: bool = True

    def __post_init__(self) -> None:
        if type(self.microbatches) is not int or self.microbatches < 1:
            raise TrainingError(f"microbatches must be a positive integer, but is {self.microbatches!r}.")
        if self.gather_dtype is not None and not _is_float(self.gather_dtype):
            raise TrainingError(
                f"gather_dtype must be a float dtype such as jnp.bfloat16, but is {self.gather_dtype!r}."
            )
        spec = self.batch_spec
        specs = spec if isinstance(spec, (tuple, list)) and not isinstance(spec, PartitionSpec) else [spec]
        if spec is not None and not all(isinstance(each, PartitionSpec) for each in specs):
            raise TrainingError(
                f"batch_spec must be a PartitionSpec or one for each argument, but is {spec!r}."
            )
        for each in specs:
            axes = [] if each is None else jax.tree.leaves(tuple(each))
            if len(set(axes)) < len(axes):
                raise TrainingError(
                    f"batch_spec {each} names a mesh axis twice. To split rows along their length too, give the mesh "
                    "a second axis, as in P('fsdp', 'seq')."
                )


def _is_float(dtype: DTypeLike) -> bool:
    try:
        return jnp.issubdtype(dtype, jnp.floating)
    except TypeError:
        return False
