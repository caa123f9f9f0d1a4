"""The shape in which PyTorch stores each stock layer's parameters, and the steps from there to Flax's."""

import dataclasses
import math

import numpy as np

from shardax.aliases import Tree
from shardax.geometry.box import Shape
from shardax.nn.experts import Experts
from shardax.planning.porting.layer_types import ParameterPath, is_stock
from shardax.planning.rules import Step

_LINEAR = ("Linear", "Dense")
_GENERAL = ("LinearGeneral", "DenseGeneral")
_NORMS = ("LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm", "BatchNorm")
_OF_NORMS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


@dataclasses.dataclass(frozen=True)
class TorchForm:
    """A tensor of PyTorch: its `suffix` and `shape`, and the `steps` from it to one layer's parameter."""

    suffix: str
    shape: Shape
    steps: tuple[Step, ...] = ()


def torch_form(parameter: ParameterPath, stacked: int) -> TorchForm | None:
    """Returns the form of a stock layer's parameter without its `stacked` leading axes, or None for any other."""
    layer = parameter.layer
    name = parameter.name.rpartition(".")[2]
    shape = parameter.shape[stacked:]
    if is_stock(layer, *_NORMS) and name in _OF_NORMS:
        return TorchForm(_OF_NORMS[name], shape) if shape else None
    if is_stock(layer, "Embed") and name == "embedding":
        return TorchForm("weight", shape) if len(shape) > 1 else None
    if is_stock(layer, "PReLU") and name == "negative_slope":
        return TorchForm("weight", (1,), (("reshape", shape),))
    is_convolution = is_stock(layer, "Conv", "ConvTranspose")
    is_linear = is_stock(layer, *_LINEAR, *_GENERAL) or isinstance(layer, Experts)
    if name not in ("kernel", "bias") or not (is_convolution or is_linear):
        return None
    inputs, outputs = _feature_axes(layer)
    if name == "bias":
        return _bias(shape, outputs)
    if is_convolution:
        return _convolution(layer, shape)
    return _linear(shape, inputs, outputs)


def _bias(shape: Shape, outputs: int) -> TorchForm | None:
    """Returns the form of a bias whose last `outputs` axes are one in PyTorch."""
    if not shape:
        return None
    flat = (*shape[:-outputs], math.prod(shape[-outputs:]))
    if flat == shape:
        return TorchForm("bias", flat)
    return TorchForm("bias", flat, (("reshape", shape),))


def _linear(shape: Shape, inputs: int, outputs: int) -> TorchForm | None:
    """Returns the form `[..., out, in]` of a kernel that ends in so many axes of `inputs` and of `outputs`."""
    lead = len(shape) - inputs - outputs
    if lead < 0:
        return None
    stored = (*shape[:lead], math.prod(shape[-outputs:]), math.prod(shape[lead:-outputs]))
    order = (*range(lead), lead + 1, lead) if lead else ()
    steps: list[Step] = [("transpose", order)]
    if inputs + outputs > 2:
        steps.append(("reshape", shape))
    return TorchForm("weight", stored, tuple(steps))


def _feature_axes(layer: Tree) -> tuple[int, int]:
    """Returns how many of the kernel's axes are inputs, and how many outputs."""
    if not is_stock(layer, *_GENERAL):
        return 1, 1
    outputs = layer.features if hasattr(layer, "features") else layer.out_features
    return np.size(layer.axis), np.size(outputs)


def _convolution(layer: Tree, shape: Shape) -> TorchForm | None:
    """Returns the form `[out, in / groups, *window]`, or for a transposed convolution `[in, out, *window]`."""
    window = np.size(layer.kernel_size)
    lead = len(shape) - window - 2
    if lead < 0:
        return None
    # Without `transpose_kernel` Flax correlates with the kernel as it is, where PyTorch mirrors it.
    mirrored = is_stock(layer, "ConvTranspose") and not layer.transpose_kernel
    channels = (lead, lead + 1) if mirrored else (lead + 1, lead)
    order = (*range(lead), *range(lead + 2, len(shape)), *channels)
    steps: list[Step] = [("transpose", order)]
    if mirrored:
        flip = (slice(None),) * lead + (slice(None, None, -1),) * window
        steps.append(("__getitem__", (flip,)))
    stored = tuple(shape[order.index(axis)] for axis in range(len(shape)))
    return TorchForm("weight", stored, tuple(steps))
