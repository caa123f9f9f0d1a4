"""The tensors of a source that no parameter holds and that an export copies, such as a vision tower's."""

from collections.abc import Collection, Iterable

from shardax.errors import CheckpointError, ExportError
from shardax.io.files.locations import PathLike
from shardax.io.formats.detect import open_source
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import View


def readable_views(source: Checkpoint, keys: Iterable[str], remedy: str) -> dict[str, View]:
    """Returns the views of `keys`. Raises, with the `remedy`, if their files are gone or have changed."""
    views = {key: source[key] for key in keys}
    if failure := _first_unreadable(views):
        key, error = failure
        raise ExportError(
            f"The export copies {len(views)} tensors that the model does not hold from its source, such as {key!r}, "
            f"but its files are gone or have changed. Put them back, or accept the loss with {remedy}."
        ) from error
    return views


def follow_export(source: Checkpoint, keys: Collection[str], folder: PathLike) -> None:
    """Makes `source` read `keys` from the export in `folder`, if that has replaced the files that held them."""
    if _first_unreadable({key: source[key] for key in keys}):
        export = open_source(folder)
        source._views.update({key: export[key] for key in keys if key in export})


def check_all_read(source: Checkpoint, unread: Collection[str]) -> None:
    """Raises if a writer would leave out these arrays of `source`, which have no view."""
    if unread:
        listed = ", ".join(f"{key!r} is {source.unread[key]}" for key in list(unread)[:3])
        raise ExportError(
            f"{len(unread)} entries of {source.name} cannot be read, and would be lost: {listed}. Save them in "
            "another form, or accept the loss by listing them in `ignore`, which is --ignore on the command line."
        )


def _first_unreadable(views: dict[str, View]) -> tuple[str, CheckpointError] | None:
    """Returns a key whose file is gone or has changed, and the error that says so, or None."""
    files = {tensor.source: key for key, view in views.items() for tensor in view.tensors if tensor.source}
    for file, key in files.items():
        try:
            file.check_unchanged()
        except CheckpointError as error:
            return key, error
    return None
