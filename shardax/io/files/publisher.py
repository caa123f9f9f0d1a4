"""The one way that anything is written: as a draft, which is checked whole and then appears at once.

The first process makes the draft and later switches it in, each time under a lease. Making a draft clears
any other, so a writer whose draft is still there at the switch has had no rival. Where the disk has locks,
a second writer waits its turn instead.
"""

import contextlib
import dataclasses
import os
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


@dataclasses.dataclass(frozen=True)
class _Workspace:
    """The folder that holds a destination's lock, lease and drafts, whose names all start with `scope`.

    It is the destination itself if that exists or is in an object store, and otherwise its parent.
    """

    folder: WritableFolder
    scope: str

    def leased(self) -> contextlib.AbstractContextManager[None]:
        return leased(self.folder, f"{self.scope}.lease")

    def draft_name(self, token: str) -> str:
        return f"{self.scope}-{token}"

    def clear_drafts(self) -> None:
        self.folder.refresh()
        files, folders = self.folder.listed()
        for name in files + folders:
            if name.startswith(f"{self.scope}-"):
                self.folder.remove(f"{name}/{self.scope}")  # its marker first, so that a live writer notices
                self.folder.remove(name)

    def is_switching(self) -> bool:
        """Returns whether a switch has begun and not ended."""
        self.folder.refresh()
        files, folders = self.folder.listed()
        marks = {f"{self.scope}.journal", f"{self.scope}.current"}
        return not marks.isdisjoint(files + folders)


@contextlib.contextmanager
def published(
    destination: WritableFolder,
    *,
    replaced: Callable[[Folder], Collection[str]],
    entries: Sequence[str],
    verify: Callable[[Draft], None] = lambda draft: None,
    error: type[ShardaxError] = CheckpointError,
) -> Iterator[Draft]:
    """Yields a draft, whose files take their places in `destination` if the block ends well in all processes.

    Args:
        destination: The folder.
        replaced: Returns the files of the destination that the new checkpoint makes obsolete, or raises
            if it must not be written there.
        entries: The files from which readers start.
        verify: Raises unless the draft is whole, if the block itself does not.
        error: The type of the error if writing fails.
    """
    is_leader = distributed.process_index() == 0
    with failures_reported(destination.name, error), contextlib.ExitStack() as stack:
        if isinstance(destination, LocalFolder) and destination.root.is_file():
            raise error(f"{destination.name} is a file, but a folder is needed. Choose another path.")
        token = secrets.token_hex(4)
        inside = True
        if is_leader:
            if isinstance(destination, LocalFolder):
                switch.finish_folder(destination.root)
            inside = _lock(destination, entries, stack)
            workspace = _workspace(destination, entries, inside)
            with workspace.leased():
                _tidy(destination, workspace)
                replaced(destination)  # raises now, before anything is written, if it is going to
                marker = f"{workspace.draft_name(token)}/{workspace.scope}"
                workspace.folder.write(marker, b"")

        # All processes use the leader's draft.
        token, inside_text = distributed.share(f"{token} {inside}")[0].split()
        workspace = _workspace(destination, entries, inside_text == "True")
        draft = Draft(workspace.folder.below(workspace.draft_name(token)), token)
        if is_leader:
            stack.callback(_discard, destination, workspace, draft)
        else:
            check_shared(lambda: _has_marker(draft, workspace), destination.name, error)
        overtaken = error(
            f"Another job has begun to write {destination.name} meanwhile and has removed this one's draft, so "
            "this one gives up. Give each job a path of its own."
        )
        try:
            distributed.barrier()
            yield draft
            distributed.barrier()
        except Exception as failure:
            # A writer whose files vanish can fail in any way. Only the leader knows that it did not remove them.
            if is_leader and _is_known_lost(draft, workspace):
                raise overtaken from failure
            raise

        if is_leader:
            with workspace.leased():
                if not _has_marker(draft, workspace):
                    raise overtaken
                verify(draft)
                obsolete = set(replaced(destination)).difference(draft.placed)
                _switch(destination, workspace, draft, obsolete, entries)
                workspace.clear_drafts()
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


def _workspace(destination: WritableFolder, entries: Sequence[str], inside: bool) -> _Workspace:
    """Returns the workspace that is `inside` the destination, or the one beside it."""
    if inside:
        entry = entries[0].encode(errors="replace")
        return _Workspace(destination, switch.PREFIX + checksum(entry))
    assert isinstance(destination, LocalFolder)
    folder_name = os.fsencode(destination.root.name)
    return _Workspace(LocalFolder(destination.root.parent), switch.PREFIX + checksum(folder_name))


def _lock(destination: WritableFolder, entries: Sequence[str], stack: contextlib.ExitStack) -> bool:
    """Takes the lock for as long as `stack`, and returns whether the draft goes inside the destination."""
    while True:
        inside = _goes_inside(destination)
        workspace = _workspace(destination, entries, inside)
        with contextlib.ExitStack() as attempt:
            attempt.enter_context(workspace.folder.lock(f"{workspace.scope}.lock"))
            if inside == _goes_inside(destination):  # the last holder may have made the folder
                stack.push(attempt.pop_all())
                return inside


def _goes_inside(destination: WritableFolder) -> bool:
    return not isinstance(destination, LocalFolder) or destination.root.is_dir()


def _tidy(destination: WritableFolder, workspace: _Workspace) -> None:
    """Finishes a switch that was cut short, and clears the drafts."""
    if workspace.folder is destination:
        switch.finish_files(destination, workspace.scope)
    workspace.clear_drafts()


def _switch(
    destination: WritableFolder,
    workspace: _Workspace,
    draft: Draft,
    obsolete: Collection[str],
    entries: Sequence[str],
) -> None:
    """Makes the draft durable, and puts it in place."""
    draft.placed.clear()  # from here on they may be in use
    if isinstance(draft.folder, LocalFolder):
        for path in (draft.folder.root, *draft.folder.root.rglob("*")):
            sync(path)
    if workspace.folder is destination:
        switch.replace_files(
            destination, workspace.scope, workspace.draft_name(draft.token), obsolete, entries
        )
        return
    assert isinstance(destination, LocalFolder) and isinstance(draft.folder, LocalFolder)
    if not destination.root.is_dir():
        draft.folder.remove(workspace.scope)
        draft.folder.root.rename(destination.root)
        sync(destination.root.parent)
        return
    # The user has made the folder meanwhile, as for a log. So the draft moves into it, and is switched there.
    inner = _workspace(destination, entries, inside=True)
    draft_name = inner.draft_name(draft.token)
    with inner.leased():
        _tidy(destination, inner)
        draft.folder.root.rename(destination.root / draft_name)
        switch.replace_files(destination, inner.scope, draft_name, obsolete, entries)
        inner.clear_drafts()


def _has_marker(draft: Draft, workspace: _Workspace) -> bool:
    """Returns whether the draft has the empty file that the leader put there, and that a rival would remove."""
    draft.folder.refresh()
    return draft.folder.has(workspace.scope)


def _is_known_lost(draft: Draft, workspace: _Workspace) -> bool:
    """Returns whether the storage answers, and says that the draft's marker is gone."""
    try:
        return not _has_marker(draft, workspace)
    except (OSError, CheckpointError):
        return False


def _discard(destination: WritableFolder, workspace: _Workspace, draft: Draft) -> None:
    """Removes what was written, unless a switch that stopped halfway depends on it."""
    with contextlib.suppress(OSError, CheckpointError):
        if workspace.is_switching():
            return
        for name in draft.placed:
            destination.remove(name)
        workspace.folder.remove(workspace.draft_name(draft.token))
