"""A repository on the Hugging Face Hub as a folder. Headers are read in ranges; payloads are downloaded or streamed."""

import contextlib
import posixpath
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    validate_repo_id,
)

from shardax.errors import CheckpointError, UnreachableError
from shardax.io.files.disk import LocalFolder
from shardax.io.files.file import File, LocalFile, Ranges, RemoteFile
from shardax.io.files.folder import Folder, is_inside
from shardax.limits import MAX_JSON_BYTES
from shardax.text import suggestion

_TIMEOUT_SECONDS = 20
_BUSY = (429, 500, 502, 503, 504)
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
    """Returns the folder at a path `inside` a repository and, if that is a file, its name there."""
    root = _repository(repository, revision, stream)
    is_file = is_inside(inside) and root.has(inside)
    if inside and not is_file and not (is_inside(inside) and any(root.listed(inside))):
        known = sorted(name for names in root.listed() for name in names)
        raise CheckpointError(f"{root.name} has no {inside!r}.{suggestion(inside, known, 'names')}")
    subfolder, only = posixpath.split(inside) if is_file else (inside, None)
    return _Subfolder(root, subfolder) if subfolder else root, only


def _repository(repository: str, revision: str | None, stream: bool) -> Folder:
    """Returns the repository at one commit. If the Hub does not answer, or wants a token, its copy in the cache."""
    try:
        validate_repo_id(repository)
        at_revision = "" if revision is None else f"/revision/{quote(revision, safe='')}"
        info = hub.ModelInfo(**_ask_api(repository + at_revision, blobs=True).json())
        if info.gated:  # its files are listed for everyone
            _ask_api(f"{repository}/auth-check")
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


def _ask_api(path: str, **parameters: Any) -> Any:
    """Sends what `HfApi` would, but repeats it while the Hub is busy. Silence is final, so that the cache serves."""
    response = http_backoff(
        "GET",
        f"{hub.constants.ENDPOINT}/api/models/{path}",
        params=parameters,
        headers=build_hf_headers(),
        timeout=_TIMEOUT_SECONDS,
        retry_on_exceptions=(),
        retry_on_status_codes=_BUSY,
    )
    hf_raise_for_status(response)
    return response


class _Subfolder(Folder):
    def __init__(self, root: Folder, subfolder: str) -> None:
        super().__init__(f"{root.name}/{subfolder}")
        self._root = root
        self._start = f"{subfolder}/"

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
        self.commit = commit
        self.stream = stream
        self._revision = revision
        self._sizes = sizes
        self._is_noted = False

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
            return Path(hub.hf_hub_download(self.name, name, revision=revision))

        with _failures_named(f"{self.name}/{name}"):
            # Asking by branch notes in the cache which commit it means, for when the Hub is out of reach.
            if not self._is_noted and self.commit in (path := download(self._revision)).parts:
                self._is_noted = True
                return path
            return download(self.commit)


class _HubFile(RemoteFile):
    """A file that is not in the cache. Unless its folder streams, the first read of payload downloads it."""

    task_bytes = 16 << 20  # the Hub counts requests

    def __init__(self, folder: _HubFolder, name: str, size: int | None) -> None:
        self.name = f"{folder.name}/{name}"
        self.downloads = not folder.stream
        self._folder = folder
        self._relative = name
        self._url = self._location = hub.hf_hub_url(folder.name, name, revision=folder.commit)
        self._local: LocalFile | None = None
        self._serves_ranges = False
        self._lock = threading.Lock()
        if self.downloads:
            self.gap = File.gap
            self.task_bytes = File.task_bytes
        if size is None:
            with _failures_named(self.name):
                size = hub.get_hf_file_metadata(self._url, timeout=_TIMEOUT_SECONDS).size
        self.size = size or 0

    def read(self, ranges: Ranges) -> None:
        return self._downloaded().read(ranges) if self.downloads else super().read(ranges)

    def peek(self, offset: int, nbytes: int) -> bytes:
        return b"".join(self.fetch(offset, offset + nbytes)) if nbytes else b""

    def check_unchanged(self) -> None:
        return  # a commit never changes

    def fetch(self, start: int, stop: int) -> Iterable[bytes]:
        with _failures_named(self.name):
            data = None if self._local else self._range(start, stop)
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
            with self._request(url, headers) as response:
                if url == self._url or response.status_code == 206:
                    hf_raise_for_status(response)
                    self._location = str(response.url) if "?" in str(response.url) else self._url
                    self._serves_ranges = response.status_code == 206
                    return bytes(response.read()) if self._serves_ranges else None
        return None

    def _request(self, url: str, headers: dict[str, str]) -> contextlib.AbstractContextManager[Any]:
        """A response that is read whole is asked for again if it breaks off, but the first may be the whole file."""
        options: dict[str, Any] = {
            "headers": headers,
            "timeout": _TIMEOUT_SECONDS,
            "retry_on_status_codes": _BUSY,
        }
        if self._serves_ranges:
            return contextlib.nullcontext(http_backoff("GET", url, follow_redirects=True, **options))
        return http_stream_backoff("GET", url, follow_redirects=True, **options)

    def _downloaded(self) -> LocalFile:
        with self._lock:
            self._local = self._local or LocalFile(self._folder.path(self._relative))
        if self._local.size != self.size:
            raise self._cut_short()
        return self._local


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


@contextlib.contextmanager
def _failures_named(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        raise _failure(subject, error) from error


def _failure(subject: str, error: Exception) -> CheckpointError:
    if isinstance(error, hub_errors.GatedRepoError):
        return CheckpointError(f"{subject} is gated. Accept its terms on the Hub and run `hf auth login`.")
    return UnreachableError(f"{subject} could not be fetched from the Hub: {error}")
