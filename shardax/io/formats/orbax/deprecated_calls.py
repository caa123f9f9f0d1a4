"""Every call that Orbax exports but marks as deprecated. The tests pin what each must do."""

from collections.abc import Sequence

import numpy as np
import orbax.checkpoint as ocp
from jax.tree_util import KeyPath

from shardax.aliases import Parsed, Tree
from shardax.geometry.box import Shape


def write_spec(
    info: ocp.type_handlers.ParamInfo, shape: Shape, chunk: Shape, dtype: np.dtype, process: int
) -> dict[str, Parsed]:
    """Returns the TensorStore spec with which `process` creates the array that `info` names."""
    return ocp.type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=info.is_ocdbt_checkpoint,
        global_shape=shape,
        local_shape=chunk,
        dtype=dtype,
        process_index=process if info.is_ocdbt_checkpoint else None,
    )


def key_name(key: object) -> str:
    """Returns what Orbax calls one step of a key path."""
    return str(ocp.utils.get_key_name(key))


def is_empty_node(node: Tree) -> bool:
    """Returns whether Orbax stores the node as an empty value, such as `{}` or None."""
    return bool(ocp.utils.is_empty_node(node))


def is_empty_or_leaf(node: Tree) -> bool:
    """Returns whether Orbax looks no further into the node."""
    return bool(ocp.utils.is_empty_or_leaf(node))


def nested(entries: Sequence[tuple[KeyPath, object]]) -> Tree:
    """Returns the dicts and lists that hold each value at its key path."""
    return ocp.utils.from_flattened_with_keypath(list(entries))
