"""Finding the weights of a tree that are matrices, and which of their axes a product sums over."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from shardax.aliases import Tree
from shardax.geometry.box import Shape
from shardax.layouts.features import Features, kernel_shape
from shardax.layouts.trees import Keys, Leaf
from shardax.nn.experts import Experts
from shardax.quant.packed import PackedArray

_STOCK_NAMES = ("kernel", "embedding")
# For each kernel of Linen's attention, its numbers of input and output axes.
_OF_ATTENTION = {"query": (1, 2), "key": (1, 2), "value": (1, 2), "out": (2, 1)}
# Names of weights and modules that are no matrices, though they have two axes in a stack of layers.
_NO_MATRIX = re.compile(r"(.*_)?(b|bias|scale|gamma|beta|log|\w*norm|conv(\dd)?)(_.*)?", re.IGNORECASE)
_HOLDS_NO_MATRIX = re.compile(r".*(norm|conv(\dd|transpose)?)(_?\d+)?", re.IGNORECASE)
_TABLE = re.compile(r".*embedding|(.*_)?(embed|embeddings|table|wte|wpe)")


@dataclasses.dataclass(frozen=True)
class Matrix:
    """How a weight is read as a matrix, or as a stack of them.

    Attributes:
        features: Its last axes, if the inputs or the outputs have several.
        transposed: Whether the inputs are its last axis, as those of an embedding are.
        is_custom: Whether it belongs to a module whose code is unknown, and which gets it dense.
        of_layer: Whether it is a layer's weight. Any other matrix is packed only if a glob picks it.
        is_guess: Whether this reading rests only on its name and shape.
    """

    features: Features | None = None
    transposed: bool = False
    is_custom: bool = False
    of_layer: bool = True
    is_guess: bool = False

    def shape(self, kernel: Shape) -> Shape:
        """Returns the shape `[..., in, out]` of the matrix of a weight of the shape `kernel`."""
        if self.features is not None:
            return self.features.matrix_shape(kernel)
        return (*kernel[:-2], kernel[-1], kernel[-2]) if self.transposed else kernel

    def of(self, weight: jax.Array) -> jax.Array:
        """Returns the dense `weight` as `[..., in, out]`."""
        return weight.mT if self.transposed else weight.reshape(self.shape(weight.shape))

    def summed_over(self, kernel: Shape, axes: Collection[int]) -> "Matrix":
        """Returns the reading whose inputs are the last run of these `axes` of the weight."""
        last = max(axes)
        if last == len(kernel) - 1:
            return dataclasses.replace(self, features=None, transposed=True)
        first = last
        while first - 1 in axes:
            first -= 1
        features = Features(kernel[first : last + 1], kernel[last + 1 :])
        return dataclasses.replace(self, features=features if features.ndim > 2 else None, transposed=False)


def matrices_of(tree: Tree, leaves: Sequence[Leaf]) -> dict[str, Matrix]:
    """Returns the reading of each of the `leaves` of `tree` that is a matrix, by its path."""
    owners = owners_of(tree)
    shapes = {leaf.keys: kernel_shape(leaf.value) for leaf in leaves if leaf.variable is None}
    matrices = {}
    for leaf in leaves:
        if id(leaf.variable) in owners:
            matrix = matrix_in_module(*owners[id(leaf.variable)], leaf)
        else:
            matrix = matrix_in_tree(leaf.keys, leaf, shapes)
        if matrix is not None:
            matrices[leaf.path] = matrix
    return matrices


def features_of(tree: Tree, leaves: Sequence[Leaf]) -> dict[str, Features]:
    """Returns the features of each kernel that has more axes than its matrix, by its path."""
    matrices = matrices_of(tree, leaves)
    return {path: matrix.features for path, matrix in matrices.items() if matrix.features is not None}


def owners_of(tree: Tree) -> dict[int, tuple[nnx.Module, str]]:
    """Returns the module that holds each Variable and its name there, by its id. A stock layer takes precedence."""
    owners: dict[int, tuple[nnx.Module, str]] = {}
    for _, module, name, variable in module_variables(tree):
        if id(variable) not in owners or runs_packed(module, name):
            owners[id(variable)] = (module, name)
    return owners


def module_variables(tree: Tree) -> Iterator[tuple[Keys, nnx.Module, str, nnx.Variable]]:
    """Yields each Variable that is an attribute of a module, after that module's path, the module and its name."""
    for keys, node in nnx.iter_graph(tree):
        if isinstance(node, nnx.Module):
            for name, attribute in vars(node).items():
                if isinstance(attribute, nnx.Variable):
                    yield keys, node, name, attribute


def runs_packed(module: nnx.Module, name: str) -> bool:
    """Returns whether the weight `name` of `module` is one that a layer of ours multiplies by as it is."""
    if isinstance(module, nnx.LinearGeneral):
        return name == "kernel" and not module.batch_axis
    if isinstance(module, nnx.Embed):
        return name == "embedding"
    return name == "kernel" and isinstance(module, nnx.Linear | Experts)


def matrix_in_module(module: nnx.Module, name: str, leaf: Leaf) -> Matrix | None:
    """Returns the reading of the weight `name` of an NNX module, or None if it is no matrix."""
    if not _may_be_matrix(leaf):
        return None
    is_stock = runs_packed(module, name)
    if isinstance(module, nnx.LinearGeneral) and name == "kernel":
        features = Features(tuple(module.in_features), tuple(module.out_features))
        return _as_packed(Matrix(features, is_custom=not is_stock), leaf)
    if is_stock:
        return _as_packed(Matrix(transposed=name == "embedding"), leaf)

    kind = type(module)
    is_flax_layer = any(base.__module__.startswith("flax.nnx.nn.") for base in kind.__mro__)
    if is_flax_layer and name == "kernel" and not isinstance(module, nnx.Einsum):
        return None  # a convolution's
    if kind.__module__.startswith("shardax.") or isinstance(leaf.variable, nnx.LoRAParam):
        return None
    if _NO_MATRIX.fullmatch(name) or _HOLDS_NO_MATRIX.fullmatch(kind.__name__):
        return None
    shape = kernel_shape(leaf.value)
    axes = _summed_in_einsum(module, len(shape))
    if axes:
        return _as_packed(Matrix(is_custom=True).summed_over(shape, axes), leaf)
    is_weight = isinstance(leaf.variable, nnx.Param) or isinstance(leaf.value, PackedArray)
    return _as_packed(_guessed(name, shape, is_weight), leaf)


def matrix_in_tree(keys: Keys, leaf: Leaf, shapes: Mapping[Keys, Shape]) -> Matrix | None:
    """Returns the reading of an array at `keys` of Linen's variables or another tree, which shows no layer types."""
    if not _may_be_matrix(leaf):
        return None
    name = str(keys[-1]) if keys else ""
    parent = str(keys[-2]) if len(keys) > 1 else ""
    shape = kernel_shape(leaf.value)
    features = _features_in_linen(keys, shapes) if name == "kernel" and keys in shapes else None
    if features is not None:
        return _as_packed(Matrix(features), leaf)
    if not keys or name in _STOCK_NAMES:  # with four axes, it is a convolution's
        return _as_packed(Matrix(transposed=name == "embedding", of_layer=len(shape) <= 3), leaf)
    if _NO_MATRIX.fullmatch(name) or _HOLDS_NO_MATRIX.fullmatch(parent):
        return None
    if "params" in keys:
        return _as_packed(_guessed(name, shape, is_weight=True), leaf)
    return _as_packed(Matrix(transposed=name.endswith("embedding"), of_layer=False, is_guess=True), leaf)


def _may_be_matrix(leaf: Leaf) -> bool:
    return leaf.role == "parameter" and len(leaf.shape) >= 2 and jnp.issubdtype(leaf.dtype, jnp.floating)


def _as_packed(matrix: Matrix, leaf: Leaf) -> Matrix:
    """Returns `matrix`, or for a packed weight the reading that it was packed with."""
    if not isinstance(leaf.value, PackedArray):
        return matrix
    return dataclasses.replace(matrix, features=leaf.value.features, transposed=leaf.value.transposed)


def _summed_in_einsum(module: nnx.Module, ndim: int) -> list[int]:
    """Returns the axes of the weight that the module's `einsum_str` sums over, as in Flax, Gemma and Tunix."""
    equation = getattr(module, "einsum_str", None)
    if not isinstance(equation, str):
        return []
    match = re.fullmatch(r"(.*),(\w+)->(.*)", equation.replace(" ", ""))
    if not match or len(match[2]) > ndim:
        return []
    inputs, weight, outputs = match.groups()
    stacked = ndim - len(weight)
    return [
        stacked + axis for axis, letter in enumerate(weight) if letter in inputs and letter not in outputs
    ]


def _guessed(name: str, shape: Shape, is_weight: bool) -> Matrix:
    """Returns the likely reading of a custom weight. Any reading gives the module the same shape back."""
    # What leads with an axis of one is added to a batch, as a class token is.
    matrix = Matrix(is_custom=True, of_layer=is_weight and shape[0] > 1, is_guess=True)
    if _TABLE.fullmatch(name):
        return matrix.summed_over(shape, [len(shape) - 1])
    if len(shape) == 3 and shape[1] < min(shape[0], shape[2]):  # [in, heads, features]
        return matrix.summed_over(shape, [0])
    return matrix


def _features_in_linen(keys: Keys, shapes: Mapping[Keys, Shape]) -> Features | None:
    """Returns a `DenseGeneral` kernel's features, which attention's four names or else the bias's shape show."""
    shape = shapes[keys]
    if len(shape) < 3:
        return None
    siblings = keys[:-2]
    if all((*siblings, name, "kernel") in shapes for name in _OF_ATTENTION) and keys[-2] in _OF_ATTENTION:
        query = shapes[*siblings, "query", "kernel"]
        # Four plain layers of a scan have the same names.
        if len(shapes.get((*siblings, "out", "bias"), ())) != len(query) - 1:
            return Features.of(shape, *_OF_ATTENTION[keys[-2]])
    bias = shapes.get((*keys[:-1], "bias"), ())
    if not bias or bias != shape[-len(bias) :] or len(bias) == len(shape):
        return None
    is_stack = len(bias) > 1 and bias[0] == shape[0]
    is_convolution = len(bias) == 1 and len(shape) > 3
    return None if is_stack or is_convolution else Features.of(shape, len(shape) - len(bias), len(bias))
