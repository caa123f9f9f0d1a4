"""A repository on the Hugging Face Hub as a folder. Headers are read in ranges; payloads are downloaded or streamed."""

import posixpath
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from shardax.errors import CheckpointError, UnreachableError
from shardax.io.files.disk import LocalFolder
from shardax.io.files.file import File, LocalFile, Ranges, RemoteFile
from shardax.io.files.folder import Folder, is_inside
from shardax.limits import MAX_JSON_BYTES
from shardax.text import suggestion

Result = TypeVar("Result")

RETRIES = 5
"""How often a request is repeated after a 429, a 5xx or a broken connection."""

_TIMEOUT_SECONDS = 20
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 300  # the length of the Hub's rate-limit window
_UNKNOWN = (
    hub_errors.RepositoryNotFoundError,
    hub_errors.RevisionNotFoundError,
    hub_errors.HFValidationError,
)


class UnknownRepositoryError(CheckpointError):
    """A name that the Hub does not show."""


def hub_location(
    repository: str, inside: str, revision: str | None, stream: bool
) -> tuple[Folder, str | None]:
    """The folder at a path `inside` a repository and, if that is a file, its name there."""
    root = _repository(repository, revision, stream)
    is_file = is_inside(inside) and root.has(inside)
    if inside and not is_file and not (is_inside(inside) and any(root.listed(inside))):
        known = sorted(name for names in root.listed() for name in names)
        raise CheckpointError(f"{root.name} has no {inside!r}.{suggestion(inside, known, 'names')}")
    subfolder, only = posixpath.split(inside) if is_file else (inside, None)
    return _Subfolder(root, subfolder) if subfolder else root, only


def _repository(repository: str, revision: str | None, stream: bool) -> Folder:
    """The repository at one commit. If the Hub does not answer, or wants a token, its copy in the cache."""
    api = hub.HfApi()
    try:
        info = _retried(
            lambda: api.model_info(
                repository, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
            ),
            connected=False,
        )
        if info.gated:  # its files are listed for everyone
            _retried(lambda: api.auth_check(repository))
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        if (cached := _cached(repository, revision)) is not None:
            return cached
        if isinstance(error, _UNKNOWN) and not isinstance(error, hub_errors.GatedRepoError):
            at = f" at revision {revision!r}" if revision else ""
            raise UnknownRepositoryError(
                f"{repository!r} is no path here, and the Hub shows no such model{at}. Check the name, "
                "or run `hf auth login` if it is private."
            ) from error
        raise _failure(f"{repository!r} is no path here and is not in the cache, and it", error) from error
    sizes = {file.rfilename: file.size for file in info.siblings or ()}
    return _HubFolder(repository, revision, str(info.sha), sizes, stream)


class _Subfolder(Folder):
    def __init__(self, root: Folder, subfolder: str) -> None:
        super().__init__(f"{root.name}/{subfolder}")
        self._root, self._start = root, f"{subfolder}/"

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        return self._root.listed(self._start + subfolder)

    def file(self, name: str) -> File:
        return self._root.file(self._start + name)

    def read(self, name: str) -> bytes:
        return self._root.read(self._start + name)

    def path(self, name: str) -> Any:
        return self._root.path(self._start + name)


class _Snapshot(LocalFolder):
    """One commit in the cache."""

    def file(self, name: str) -> File:
        return _of_commit(LocalFile(self.root / name), self.root.name)


class _HubFolder(Folder):
    def __init__(
        self, repository: str, revision: str | None, commit: str, sizes: dict[str, int | None], stream: bool
    ) -> None:
        super().__init__(repository)
        self.commit, self.stream = commit, stream
        self._revision, self._sizes, self._is_noted = revision, sizes, False

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        start = posixpath.join(subfolder, "")
        below = [name.removeprefix(start).partition("/") for name in self._sizes if name.startswith(start)]
        return [name for name, slash, _ in below if not slash], sorted(
            {name for name, slash, _ in below if slash}
        )

    def file(self, name: str) -> File:
        cached = hub.try_to_load_from_cache(self.name, name, revision=self.commit)
        return _of_commit(
            LocalFile(cached) if isinstance(cached, str) else _HubFile(self, name, self._sizes[name]),
            self.commit,
        )

    def read(self, name: str) -> bytes:
        if (self._sizes[name] or 0) <= MAX_JSON_BYTES:
            self.path(name)  # so that it is there when the Hub is not
        return super().read(name)

    def path(self, name: str) -> Path:
        def download(revision: str | None) -> Path:
            return Path(_retried(lambda: hub.hf_hub_download(self.name, name, revision=revision)))

        try:
            # Asking by branch notes in the cache which commit it means, for when the Hub is out of reach.
            if not self._is_noted and self.commit in (path := download(self._revision)).parts:
                self._is_noted = True
                return path
            return download(self.commit)
        except Exception as error:
            raise _failure(f"{self.name}/{name}", error) from error


class _HubFile(RemoteFile):
    """A file that is not in the cache. Unless its folder streams, the first read of payload downloads it."""

    task_bytes = 16 << 20  # the Hub counts requests

    def __init__(self, folder: _HubFolder, name: str, size: int | None) -> None:
        self.name, self.downloads = f"{folder.name}/{name}", not folder.stream
        self._folder, self._relative = folder, name
        self._url = self._location = hub.hf_hub_url(folder.name, name, revision=folder.commit)
        self._local: LocalFile | None = None
        self._lock = threading.Lock()
        if self.downloads:
            self.gap, self.task_bytes = File.gap, File.task_bytes
        if size is None:
            size = self._asked(lambda: hub.get_hf_file_metadata(self._url, timeout=_TIMEOUT_SECONDS)).size
        self.size = size or 0

    def read(self, ranges: Ranges) -> None:
        return self._downloaded().read(ranges) if self.downloads else super().read(ranges)

    def peek(self, offset: int, nbytes: int) -> bytes:
        return b"".join(self.fetch(offset, offset + nbytes)) if nbytes else b""

    def check_unchanged(self) -> None:
        return  # a commit never changes

    def fetch(self, start: int, stop: int) -> Iterable[bytes]:
        data = None if self._local else self._asked(lambda: self._range(start, stop))
        if data is None:  # it is here by now, or the server ignores ranges
            return [self._downloaded().peek(start, stop - start)]
        if len(data) != stop - start:
            raise self._cut_short()
        return [data]

    def _range(self, start: int, stop: int) -> bytes | None:
        # The Hub redirects to a signed address, which serves further ranges until it expires and takes no token.
        for url in dict.fromkeys((self._location, self._url)):
            headers = (build_hf_headers() if url == self._url else {}) | {
                "Range": f"bytes={start}-{stop - 1}"
            }
            request = hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            )
            with request as response:
                if url == self._url or response.status_code == 206:
                    hf_raise_for_status(response)
                    self._location = str(response.url) if "?" in str(response.url) else self._url
                    return bytes(response.read()) if response.status_code == 206 else None
        return None

    def _downloaded(self) -> LocalFile:
        with self._lock:
            self._local = self._local or LocalFile(self._folder.path(self._relative))
        if self._local.size != self.size:
            raise self._cut_short()
        return self._local

    def _asked(self, request: Callable[[], Result]) -> Result:
        try:
            return _retried(request)
        except Exception as error:
            raise _failure(self.name, error) from error


def _of_commit(file: File, commit: str) -> File:
    file.fingerprint = commit  # whether or not this host has it in its cache
    return file


def _cached(repository: str, revision: str | None) -> Folder | None:
    try:
        root = Path(
            hub.snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[])
        )
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HFValidationError):
        return None
    return _Snapshot(root)


def _retried(request: Callable[[], Result], connected: bool = True) -> Result:
    """Repeats a request that may yet succeed. Unless the Hub has been `connected` to, silence is final."""
    for attempt in range(RETRIES):
        try:
            return request()
        except Exception as error:
            response: Any = getattr(error, "response", None)
            is_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
            if not (connected and is_transport) and (
                response is None or not (response.status_code == 429 or response.status_code >= 500)
            ):
                raise
            time.sleep(min(_pause(response, attempt), _LONGEST_PAUSE_SECONDS))
    return request()


def _pause(response: Any, attempt: int) -> float:
    headers = {} if response is None else response.headers
    if headers.get("Retry-After", "").isdigit():
        return int(headers["Retry-After"])
    if response is not None and response.status_code == 429 and (limit := parse_ratelimit_headers(headers)):
        return limit.reset_in_seconds
    return _FIRST_PAUSE_SECONDS * 2**attempt


def _failure(subject: str, error: Exception) -> CheckpointError:
    if isinstance(error, hub_errors.GatedRepoError):
        return CheckpointError(f"{subject} is gated. Accept its terms on the Hub and run `hf auth login`.")
    return UnreachableError(f"{subject} could not be fetched from the Hub: {error}")
