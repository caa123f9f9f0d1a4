import math

import jax
import numpy as np
from jax.sharding import AxisType, Mesh


def mesh_of(explicit=False, first=0, **sizes):
    """A mesh over consecutive devices: `mesh_of(fsdp=2, tp=2)`."""
    shape = tuple(sizes.values())
    devices = np.array(jax.devices()[first : first + math.prod(shape)]).reshape(shape)
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))
