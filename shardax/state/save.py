"""`save`: a tree in any layout as an ordinary Orbax checkpoint."""

import contextlib
import json
import posixpath
import re
import time
from collections.abc import Callable, Iterator

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx

from shardax import distributed
from shardax.aliases import Tree
from shardax.errors import CheckpointError
from shardax.io.files.folder import WritableFolder
from shardax.io.files.locations import PathLike, destination, locate, text_of
from shardax.io.files.publisher import failures_reported, published
from shardax.io.formats import checksums, orbax
from shardax.io.formats.leaf_info import describe
from shardax.io.formats.orbax.contents import UNFINISHED
from shardax.io.formats.orbax.items import manifest_of
from shardax.io.formats.orbax.logical_writer import settle, snapshot_of, tree_handler
from shardax.io.formats.orbax.own_files import files_of_checkpoint
from shardax.io.formats.orbax.seal import seal
from shardax.io.formats.orbax.stored_arrays import PLAIN_NAME, check_credentials, damage_reported, plain_path
from shardax.io.formats.weight_names import is_of_a_model
from shardax.layouts.targets import parts_of
from shardax.layouts.trees import flatten
from shardax.state.stored_tree import check_storable, stored_tree

_URL_SYNTAX = re.compile(r"[%#?|]")  # Orbax puts a path into a URL to write there


def save(
    path: PathLike, tree: Tree, *, overwrite: bool = False, trainable: nnx.filterlib.Filter = None
) -> None:
    """Saves a tree in any layout as an ordinary Orbax checkpoint, with logical shapes and no padding.

        sx.save(path, {"model": model, "optimizer": optimizer, "step": step})

    Nothing is gathered. The checkpoint appears whole or not at all. With several processes, all must
    call it. To save in the background, use `sx.args.Save` with an `ocp.CheckpointManager`.

    Args:
        path: A local folder, or a new one under gs://.
        tree: A pytree of arrays, numbers, strings, NNX objects and packed weights.
        overwrite: Whether to replace a checkpoint at `path`. It is kept until the new one is whole, and
            other files in its folder stay.
        trainable: An NNX filter for which parameters are recorded as trainable. By default those
            are the `nnx.Param`s, and outside NNX all dense floating-point parameters.

    Raises:
        CheckpointError: if `path` is taken, or the files cannot be written.
    """
    save_stored(path, lambda: stock_args(tree, trainable, in_background=False), overwrite)


def stock_args(
    tree: Tree, trainable: nnx.filterlib.Filter, *, in_background: bool = True
) -> ocp.args.PyTreeSave:
    """Returns the tree in its stored form and on the host, with its metadata. Every process must call it."""
    leaves, _ = flatten(tree)
    check_storable(tree, leaves)
    manifest = manifest_of(describe(leaves, trainable))
    if distributed.process_count() > 1:
        distributed.agree(checksums.of_json(manifest), "the trees that they save")
    with jax.set_mesh(None):
        parts = []
        for leaf in leaves:
            parts.append({name: snapshot_of(part, leaf.path) for name, part in parts_of(leaf.value).items()})
        snapshots = [snapshot for by_name in parts for snapshot in by_name.values()]
        settle(snapshots, in_background=in_background)
    return ocp.args.PyTreeSave(stored_tree(tree, leaves, parts, str), custom_metadata=manifest)


def save_stored(path: PathLike, stored: Callable[[], ocp.args.PyTreeSave], overwrite: bool) -> None:
    """Saves the tree that `stored` gives in its stored form."""
    with distributed.together(), contextlib.closing(tree_handler()) as handler:
        where = text_of(path)
        began = time.time_ns()
        if UNFINISHED in posixpath.basename(where):
            raise CheckpointError(f"Orbax would take {where} for an unfinished save. Choose another name.")
        with _draft(where, overwrite) as draft:
            args = stored()
            _begin_operation(handler)
            handler.save(draft, args=args)
            distributed.barrier()
            if distributed.process_index() == 0:
                finalize(handler, draft)
                _commit(draft, handler.typestr(), began)


def _commit(draft: epath.Path, handler_name: str, began: int) -> None:
    """Writes the two files by which Orbax knows a finished checkpoint."""
    step = {
        "item_handlers": handler_name,
        "metrics": {},
        "performance_metrics": {},
        "init_timestamp_nsecs": began,
        "commit_timestamp_nsecs": time.time_ns(),
        "custom_metadata": {},
    }
    (draft / orbax.STEP_FILE).write_text(json.dumps(step))
    (draft / orbax.COMMIT_FILE).write_text("")


def _begin_operation(handler: ocp.PyTreeCheckpointHandler) -> None:
    """Keeps the handler from awaiting the signals of the last save that Orbax began, which may have failed."""
    # With its processes named, Orbax does without a collective that needs equally many devices in each.
    processes = set(range(jax.process_count())) if jax.distributed.is_initialized() else None
    options = ocp.options.MultiprocessingOptions(active_processes=processes)
    with distributed.collectively():
        checkpointer = ocp.Checkpointer(handler, multiprocessing_options=options)
        checkpointer.synchronize_next_awaitable_signal_operation_id()


def finalize(handler: ocp.PyTreeCheckpointHandler, path: epath.Path) -> None:
    """Merges what the processes wrote, and raises unless that is whole."""
    with damage_reported(f"What was just written to {path}"):
        handler.finalize(path if "://" in str(path) else epath.Path(plain_path(str(path))))
    seal(path)


def check_name(path: str) -> None:
    """Raises if Orbax would write somewhere else than at `path`."""
    if path.startswith("s3://"):
        raise CheckpointError(
            f"Orbax cannot write to {path}. Save to a disk and copy the folder, which sx.restore reads from "
            "there, or use sx.export or sx.records."
        )
    check_credentials(path)
    if _URL_SYNTAX.search(path) or ("://" in path and not PLAIN_NAME.fullmatch(path)):
        raise CheckpointError(
            f"Orbax cannot write to {path}, as it takes some of its characters for a URL's or a glob's. Rename "
            "the folder, or on a disk use sx.save, which takes any name."
        )


@contextlib.contextmanager
def _draft(where: str, overwrite: bool) -> Iterator[epath.Path]:
    """Yields the folder to write into: on a disk a draft that is then published, and in a bucket the path itself."""
    if "://" not in where:
        folder = destination(where)
        entries = (orbax.TREE_FILE, orbax.STEP_FILE, orbax.COMMIT_FILE)
        with published(folder, replaced=lambda _: _replaced(folder, overwrite), entries=entries) as draft:
            yield epath.Path(plain_path(draft.folder.name))
        return
    check_name(where)
    if distributed.process_index() == 0 and locate(where) is not None:
        raise CheckpointError(
            f"{where} exists and cannot be replaced safely, as its storage renames no folders. Choose another path."
        )
    with failures_reported(where):
        if distributed.process_index() == 0:
            epath.Path(where).mkdir(parents=True, exist_ok=True)
        distributed.barrier()
        yield epath.Path(where)  # it is a checkpoint once its last file is there


def _replaced(folder: WritableFolder, overwrite: bool) -> set[str]:
    """Lists the files of the checkpoint that a save into `folder` replaces, if it may."""
    if orbax.matches(folder):
        if not overwrite:
            raise CheckpointError(
                f"{folder.name} holds a checkpoint already. Choose another path, or pass overwrite=True."
            )
        with damage_reported(folder.name):
            return files_of_checkpoint(folder)
    files, subfolders = folder.listed()
    others = [name for name in files if is_of_a_model(name)]
    others += [name for name in subfolders if name.isdigit() and orbax.matches(folder, None, name)]
    if others:
        raise CheckpointError(
            f"{folder.name} holds {others[0]}, which a checkpoint in the folder itself would hide. Choose another path."
        )
    return set()
