"""The one way that anything is written: as a draft, which is checked whole and then appears at once.

The first process makes the draft, and later switches, each under a lease. Making a draft clears any
other, so a writer whose draft is still there at the switch has had no rival. Where the disk has locks,
a second writer waits its turn instead.
"""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from shardax import distributed
from shardax.errors import CheckpointError, ShardaxError
from shardax.io.files import switch
from shardax.io.files.disk import LocalFolder, sync
from shardax.io.files.file import checksum
from shardax.io.files.folder import Folder, WritableFolder
from shardax.io.files.lease import leased

VISIBLE_SECONDS = 5
"""How long a shared file system may take to show one process what another has made."""


@dataclasses.dataclass
class Draft:
    """Where the new files go.

    Attributes:
        folder: Its files appear at the destination under the same names.
        token: Unique to this write.
        placed: Files that the writer put straight at the destination, under names with the token,
            where no reader looks before the draft is published.
    """

    folder: WritableFolder
    token: str
    placed: list[str] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def published(
    destination: WritableFolder,
    *,
    replaced: Callable[[Folder], Collection[str]],
    entries: Sequence[str],
    verify: Callable[[Draft], None] = lambda draft: None,
    error: type[ShardaxError] = CheckpointError,
) -> Iterator[Draft]:
    """A draft to write into, whose files take their places in `destination` if the block ends well in all processes.

    Args:
        destination: The folder.
        replaced: Gives the files of the destination that the new checkpoint makes obsolete, or raises
            if it must not be written there.
        entries: The files from which readers start.
        verify: Raises unless the draft is whole, if the block itself does not.
        error: The type of the error if writing fails.
    """
    leads = distributed.process_index() == 0
    with failures_reported(destination.name, error), contextlib.ExitStack() as stack:
        if isinstance(destination, LocalFolder) and destination.root.is_file():
            raise error(f"{destination.name} is a file, but a folder is needed. Choose another path.")
        token = secrets.token_hex(4)
        inside = True
        if leads:
            if isinstance(destination, LocalFolder):
                switch.finish_folder(destination.root)
            inside = _lock(destination, entries, stack)
            home, scope = _home(destination, entries, inside)
            with leased(home, f"{scope}.lease"):
                _tidy(destination, home, scope)
                replaced(destination)
                home.write(f"{scope}-{token}/{scope}", b"")
        token, place = distributed.share(f"{token} {inside}")[0].split()
        home, scope = _home(destination, entries, place == "True")
        draft = Draft(home.below(f"{scope}-{token}"), token)
        if leads:
            stack.callback(_discard, destination, home, scope, draft)
        else:
            check_shared(lambda: _has(draft.folder, scope), destination.name, error)
        distributed.barrier()
        yield draft
        distributed.barrier()
        if leads:
            with leased(home, f"{scope}.lease"):
                if not _has(draft.folder, scope):
                    raise error(
                        f"Another job has begun to write {destination.name} meanwhile, so this one gives up."
                    )
                verify(draft)
                _switch(
                    destination,
                    home,
                    scope,
                    draft,
                    set(replaced(destination)).difference(draft.placed),
                    entries,
                )
                _clear_drafts(home, scope)
    distributed.barrier()


def check_shared(
    is_visible: Callable[[], bool], name: str, error: type[ShardaxError] = CheckpointError
) -> None:
    """Raises unless this process comes to see what the first one has made."""
    deadline = time.monotonic() + VISIBLE_SECONDS
    while not is_visible():
        if time.monotonic() > deadline:
            raise error(
                f"This process does not see what the first one wrote to {name}. All need one shared folder; "
                "without one, use sx.records."
            )
        time.sleep(0.1)


@contextlib.contextmanager
def failures_reported(name: str, kind: type[ShardaxError] = CheckpointError) -> Iterator[None]:
    """Turns what a disk or a server raises into a typed error."""
    try:
        yield
    except OSError as error:
        raise kind(
            f"{name} could not be saved: {error.strerror or error}. A checkpoint that was there is whole, or "
            "wholly replaced."
        ) from error


def _home(destination: WritableFolder, entries: Sequence[str], inside: bool) -> tuple[WritableFolder, str]:
    """Returns the folder of the lock and the drafts, and how their names begin."""
    if inside:
        return destination, switch.PREFIX + checksum(entries[0].encode(errors="replace"))
    assert isinstance(destination, LocalFolder)
    return LocalFolder(destination.root.parent), switch.PREFIX + checksum(
        bytes(destination.root).rpartition(b"/")[2]
    )


def _lock(destination: WritableFolder, entries: Sequence[str], stack: contextlib.ExitStack) -> bool:
    """Takes the lock. Gives whether the draft goes inside the destination, or beside it."""
    while True:
        inside = _goes_inside(destination)
        home, scope = _home(destination, entries, inside)
        with contextlib.ExitStack() as attempt:
            attempt.enter_context(home.lock(f"{scope}.lock"))
            if inside == _goes_inside(destination):  # the last holder may have made the folder
                stack.push(attempt.pop_all())
                return inside


def _goes_inside(destination: WritableFolder) -> bool:
    return not isinstance(destination, LocalFolder) or destination.root.is_dir()


def _tidy(destination: WritableFolder, home: WritableFolder, scope: str) -> None:
    """Finishes a switch that was cut short, and clears the drafts."""
    if home is destination:
        switch.finish_files(home, scope)
    _clear_drafts(home, scope)


def _switch(
    destination: WritableFolder,
    home: WritableFolder,
    scope: str,
    draft: Draft,
    obsolete: Collection[str],
    entries: Sequence[str],
) -> None:
    draft.placed.clear()  # from here on they may be in use
    if isinstance(draft.folder, LocalFolder):
        for path in (draft.folder.root, *draft.folder.root.rglob("*")):
            sync(path)
    if home is destination:
        return switch.replace_files(destination, scope, f"{scope}-{draft.token}", obsolete, entries)
    assert isinstance(destination, LocalFolder) and isinstance(draft.folder, LocalFolder)
    if destination.root.is_dir():  # the user has made it meanwhile, as for a log
        scope = _home(destination, entries, inside=True)[1]
        with leased(destination, f"{scope}.lease"):
            _tidy(destination, destination, scope)
            draft.folder.root.rename(destination.root / f"{scope}-{draft.token}")
            switch.replace_files(destination, scope, f"{scope}-{draft.token}", obsolete, entries)
            return _clear_drafts(destination, scope)
    draft.folder.remove(scope)
    draft.folder.root.rename(destination.root)
    return sync(destination.root.parent)


def _has(folder: WritableFolder, name: str) -> bool:
    folder.refresh()
    return folder.has(name)


def _clear_drafts(home: WritableFolder, scope: str) -> None:
    home.refresh()
    for name in (name for names in home.listed() for name in names if name.startswith(f"{scope}-")):
        home.remove(f"{name}/{scope}")  # first, so that a writer that is alive notices
        home.remove(name)


def _discard(destination: WritableFolder, home: WritableFolder, scope: str, draft: Draft) -> None:
    """Removes what was written, unless a switch that stopped halfway depends on it."""
    with contextlib.suppress(OSError, CheckpointError):
        home.refresh()
        if not any(f"{scope}.{kind}" in names for kind in ("journal", "current") for names in home.listed()):
            for name in draft.placed:
                destination.remove(name)
            home.remove(f"{scope}-{draft.token}")
