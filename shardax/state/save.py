"""`save`: a tree in any layout as an ordinary Orbax checkpoint."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from shardax.errors import CheckpointError, ShardaxError
from shardax.io.files.publisher import finish_replacing, replacement_of
from shardax.io.formats.orbax.contents import STEP_FILE, PathLike, absolute, holds_checkpoint
from shardax.io.formats.orbax.logical_writer import not_saved, tree_handler
from shardax.state.args import Save, stock_args

_barriers = itertools.count()


def save(path: PathLike, tree: Any, *, overwrite: bool = False, trainable: Any = None) -> None:
    """Saves a tree in any layout as an ordinary Orbax checkpoint, with logical shapes and no padding.

        sx.save(path, {"model": model, "optimizer": optimizer, "step": step})

    Nothing is gathered. The checkpoint appears whole or not at all. With several processes, all must
    call it. To save in the background, use `sx.args.Save` with an `ocp.CheckpointManager`.

    Args:
        path: The folder to create.
        tree: Any pytree of arrays, numbers, strings, NNX objects and packed weights.
        overwrite: Whether to replace a checkpoint at `path`, with every file in its folder. It is
            kept until the new one is whole.
        trainable: An NNX filter for which parameters are recorded as trainable. By default those
            are the `nnx.Param`s, and outside NNX all dense floating-point parameters.

    Raises:
        CheckpointError: if `path` is taken, or the files cannot be written.
    """
    save_stored(absolute(path), stock_args(Save(tree, trainable=trainable)), overwrite)


def save_stored(path: epath.Path, args: ocp.args.PyTreeSave, overwrite: bool) -> None:
    """Saves a tree that is in its stored form already."""
    try:
        _together(lambda: finish_replacing(path))
        replaces = _replaces(path, overwrite)
        _write(replacement_of(path) if replaces else path, args)
        _together(lambda: finish_replacing(path))
    except ShardaxError:
        raise
    except (OSError, ValueError) as error:
        raise not_saved(str(path), error) from error


def _replaces(path: epath.Path, overwrite: bool) -> bool:
    if not path.exists():
        return False
    if not path.is_dir() or (any(path.iterdir()) and not holds_checkpoint(path)):
        raise CheckpointError(
            f"{path} exists and is no checkpoint, so it is left alone. Choose another path."
        )
    if holds_checkpoint(path) and not overwrite:
        raise CheckpointError(
            f"{path} holds a checkpoint already. Choose another path, or pass overwrite=True."
        )
    if "://" in str(path):
        raise CheckpointError(
            f"{path} cannot be replaced safely, as its storage renames no folders. Choose another path."
        )
    if inner := next(path.glob(f"*/{STEP_FILE}"), None):
        raise CheckpointError(
            f"Replacing {path} would delete the checkpoint {inner.parent}. Move that out of it first."
        )
    return True


def _write(path: epath.Path, args: ocp.args.PyTreeSave) -> None:
    with ocp.Checkpointer(tree_handler()) as checkpointer:
        try:
            checkpointer.save(path, args=args)
        except Exception:
            # On a full disk, the space is needed. Other processes may still be writing there.
            if (
                jax.process_count() == 1
                and (unfinished := checkpointer.get_temporary_path(path).get()).exists()
            ):
                unfinished.rmtree()
            raise


def _together(action: Callable[[], None]) -> None:
    """Runs `action` in the first process while the others wait."""
    if jax.process_index() == 0:
        action()
    ocp.multihost.sync_global_processes(f"shardax:save:{next(_barriers)}")
