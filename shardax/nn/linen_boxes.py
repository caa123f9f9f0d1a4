"""Adapters in Linen's variables. Each is a box around a parameter, which Linen opens when a layer asks for it."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax.core import meta

from shardax.aliases import Tree
from shardax.layouts.flat_array import LeafValue


class _Box(meta.AxisMetadata):
    """A box around a parameter. A scan tells only the outermost box about its axis, so this passes that on."""

    base: Tree

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return dataclasses.replace(self, base=meta.add_axis(self.base, index, params))  # type: ignore[type-var]

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return dataclasses.replace(self, base=meta.remove_axis(self.base, index, params))  # type: ignore[type-var]

    def replace_boxed(self, val: Tree) -> Tree:
        return val


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted(_Box):
    """A kernel or table `base`, plus `scale * lora_a @ lora_b` in its shape."""

    base: Tree
    lora_a: LeafValue
    lora_b: LeafValue
    scale: float = dataclasses.field(metadata={"static": True})
    dropout: float = dataclasses.field(metadata={"static": True})
    attends: bool = dataclasses.field(metadata={"static": True})
    idle_dropout: float = dataclasses.field(default=0.0, metadata={"static": True})

    def unbox(self) -> jax.Array:
        base = meta.unbox(self.base)
        update = jnp.matmul(self.lora_a, self.lora_b, precision=jax.lax.Precision.HIGHEST)
        return (base + self.scale * update.reshape(base.shape)).astype(base.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Replaced(_Box):
    """A parameter `base` of `modules_to_save`, and the copy that is used and trained in its place."""

    base: Tree
    lora_value: LeafValue

    def unbox(self) -> jax.Array:
        return self.lora_value
