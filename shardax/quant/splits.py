"""How a weight is split over a mesh, and running a function on each device's share of it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from shardax.aliases import Tree
from shardax.errors import LayoutError
from shardax.layouts.placement import splits_of
from shardax.quant.packed import PackedArray

Names = tuple[str, ...]
"""The mesh axes that split one array axis, major first."""

Spec = tuple[Names, ...]


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh that a weight is on, and the mesh axes that split each of its logical axes."""

    mesh: Mesh | AbstractMesh
    spec: Spec

    @property
    def names(self) -> frozenset[str]:
        """Every mesh axis that splits the weight."""
        return frozenset(name for names in self.spec for name in names)

    def ways(self, names: Names) -> int:
        """Returns the number of shares that `names` make."""
        return math.prod(self.mesh.shape[name] for name in names)

    def axes(self, kind: AxisType) -> frozenset[str]:
        """Returns the mesh axes of one kind."""
        return _axes(self.mesh, kind)

    def part_specs(self, w: PackedArray) -> dict[str, Spec]:
        """Returns the split of each part. Scales that the cuts would not share out evenly are repeated."""
        specs = {}
        for name, axes in w.part_axes().items():
            spec = []
            for size, axis in zip(getattr(w, name).shape, axes, strict=True):
                names = () if axis is None else self.spec[axis]
                spec.append(names if size % self.ways(names) == 0 else ())
            specs[name] = tuple(spec)
        for size, grain, names in zip(w.shape, w.grain(), self.spec, strict=True):
            if size % (grain * self.ways(names)):
                raise LayoutError(
                    f"{w} cannot be cut {self.ways(names)} ways along an axis of {size}: each share must be "
                    f"a multiple of {grain}. Split another axis, or use fewer devices."
                )
        return specs

    def sharding(self, spec: Spec) -> NamedSharding:
        """Returns `spec` on this mesh."""
        return NamedSharding(self.mesh, _partition_spec(spec))

    def reshard(self, array: jax.Array, spec: Spec) -> jax.Array:
        """Returns `array` with `spec` in its type. Auto axes are left to the compiler."""
        explicit = self.axes(AxisType.Explicit)
        if not explicit:
            return array
        typed = tuple(only_axes(names, explicit) for names in spec)
        if typed_spec(array) == typed and not jax.typeof(array).sharding.mesh.empty:
            return array
        return jax.sharding.reshard(array, self.sharding(typed))

    def run(
        self,
        function: Callable[..., Tree],
        operands: Sequence[tuple[jax.Array | PackedArray, Spec]],
        out_spec: Spec,
        *,
        whole_mesh: bool = False,
    ) -> Tree:
        """Returns `function` of each device's share of the operands, which may be arrays or packed arrays.

        Each array that it returns is split by `out_spec`. Auto axes that do not split the weight stay with
        the compiler, unless `whole_mesh`.
        """
        arrays: list[jax.Array | PackedArray] = []
        specs: list[PartitionSpec | PackedArray] = []
        for operand, spec in operands:
            if isinstance(operand, PackedArray):
                part_specs = Split(self.mesh, spec).part_specs(operand)
                placed = {
                    name: self.reshard(part, part_specs[name]) for name, part in operand.parts().items()
                }
                arrays.append(operand.with_parts(placed, None))
                partition_specs = {name: _partition_spec(part_spec) for name, part_spec in part_specs.items()}
                specs.append(operand.with_parts(partition_specs, None))
            else:
                arrays.append(self.reshard(operand, spec))
                specs.append(_partition_spec(spec))
        names = self.axes(AxisType.Explicit) | (self.axes(AxisType.Auto) if whole_mesh else self.names)
        mapped = functools.partial(jax.shard_map, mesh=self.mesh, axis_names=names)
        if self.axes(AxisType.Manual):
            return _nested(mapped, function, tuple(specs), _partition_spec(out_spec))(*arrays)
        return mapped(function, in_specs=tuple(specs), out_specs=_partition_spec(out_spec))(*arrays)


def _nested(
    mapped: Callable[..., Callable[..., Tree]],
    function: Callable[..., jax.Array],
    specs: tuple[Tree, ...],
    out_spec: PartitionSpec,
) -> Callable[..., jax.Array]:
    """Returns `function` in a `shard_map` inside another, differentiated within the map instead of through it.

    JAX gives the residuals of a nested map the outer map's axes again, and then cannot lower them.
    """
    forward = mapped(function, in_specs=specs, out_specs=out_spec)

    def backward(operands: tuple[Tree, ...], gradient: jax.Array) -> tuple[Tree, ...]:
        def of_floats(tree: tuple[Tree, ...]) -> tuple[Tree, ...]:
            """Keeps the entries of a tree like `operands` that stand for floats."""
            return jax.tree.map(
                lambda array, entry: entry if jnp.issubdtype(array.dtype, jnp.floating) else None,
                operands,
                tree,
            )

        def pull_back(gradient: jax.Array, *local: Tree) -> tuple[Tree, ...]:
            _, vjp = jax.vjp(function, *local)
            return of_floats(vjp(gradient))

        return mapped(pull_back, in_specs=(out_spec, *specs), out_specs=of_floats(specs))(gradient, *operands)

    differentiable = jax.custom_vjp(lambda *operands: forward(*operands))
    differentiable.defvjp(lambda *operands: (forward(*operands), operands), backward)
    return differentiable


def typed_spec(array: jax.Array) -> Spec:
    """Returns the split that the type of `array` shows, which is that over Explicit axes."""
    return splits_of(jax.typeof(array).sharding.spec, array.ndim)


def only_axes(names: Names, kept: Collection[str]) -> Names:
    """Returns the mesh axes of `names` that are among `kept`, in their order."""
    return tuple(name for name in names if name in kept)


def split_of(w: jax.Array | PackedArray, *others: jax.Array) -> Split | None:
    """Returns how the dense or packed `w` is split here, or None if it and the `others` are local arrays.

    A concrete array has a sharding, and a tracer's type shows the split over Explicit axes. Over Auto axes only a
    packed array's static sharding shows it. Axes of an enclosing `shard_map` have done their splitting already.
    """
    array = w.words if isinstance(w, PackedArray) else w
    is_transposed = isinstance(w, PackedArray) and w.transposed
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    known = None
    if is_concrete and isinstance(array.sharding, NamedSharding):
        known = array.sharding
    elif isinstance(w, PackedArray) and isinstance(array, jax.Array) and not is_concrete:
        known = w.sharding

    mesh = _mesh_of((array, *others), known)
    if mesh is None:
        return None
    auto = _axes(mesh, AxisType.Auto)
    if not _axes(mesh, AxisType.Explicit) and all(mesh.shape[name] == 1 for name in auto):
        return None

    typed = _swapped_if(typed_spec(array), is_transposed)
    if known is None or dict(known.mesh.shape) != dict(mesh.shape):
        return Split(mesh, typed)
    # The words' own sharding is in stored order, and the static one in logical order.
    declared = _swapped_if(splits_of(known.spec, w.ndim), is_transposed and is_concrete)
    spec = [explicit + only_axes(names, auto) for explicit, names in zip(typed, declared, strict=True)]
    return Split(mesh, tuple(spec))


def _mesh_of(arrays: Sequence[jax.Array], known: NamedSharding | None) -> Mesh | AbstractMesh | None:
    """Returns the ambient mesh, or else the first that an array's type shows. `known` may give it its devices."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(array).sharding.mesh for array in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if known is not None and (mesh is None or mesh == known.mesh.abstract_mesh):
        return known.mesh
    return mesh


def first_index(names: Names, share: int) -> int | jax.Array:
    """Returns, inside `Split.run`, where this device's `share` elements start on an axis that `names` split."""
    return lax.axis_index(names) * share if names else 0


def require_arrays(w: PackedArray, verb: str) -> None:
    """Raises unless the parts of `w` are consistent arrays in their logical shapes."""
    if any(not jax.tree_util.all_leaves([part]) for part in w.parts().values()):
        raise LayoutError(f"Cannot {verb} {w} in a flat or ragged layout. Call sx.unshard on it first.")
    w.check()


def _axes(mesh: Mesh | AbstractMesh, kind: AxisType) -> frozenset[str]:
    return frozenset(
        name for name, axis_type in zip(mesh.axis_names, mesh.axis_types, strict=True) if axis_type == kind
    )


def _partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in spec))


def _swapped_if(spec: Spec, swap: bool) -> Spec:
    return (*spec[:-2], spec[-1], spec[-2]) if swap else spec
