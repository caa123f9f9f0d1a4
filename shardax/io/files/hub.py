"""A repository on the Hugging Face Hub as a folder. Headers are read in ranges; payloads are downloaded or streamed."""

import contextlib
import posixpath
import threading
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any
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
from shardax.io.files.folder import Folder, Subfolder, is_inside
from shardax.limits import MAX_JSON_BYTES
from shardax.text import suggestion

if TYPE_CHECKING:
    from httpx2 import Response  # the Hub client's HTTP library

_TIMEOUT_SECONDS = 20
_BUSY_STATUSES = (429, 500, 502, 503, 504)
_NOT_FOUND_ERRORS = (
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
    if not inside:
        return root, None
    if is_inside(inside) and root.has(inside):
        subfolder, name = posixpath.split(inside)
        folder = Subfolder(root, subfolder) if subfolder else root
        return folder, name
    if is_inside(inside) and any(root.listed(inside)):
        return Subfolder(root, inside), None
    files, folders = root.listed()
    advice = suggestion(inside, sorted(files + folders), "names")
    raise CheckpointError(f"{root.name} has no {inside!r}.{advice}")


def _repository(repository: str, revision: str | None, stream: bool) -> Folder:
    """Returns the repository at one commit, or its copy in the cache if the Hub does not answer or wants a token."""
    try:
        validate_repo_id(repository)
        at_revision = "" if revision is None else f"/revision/{quote(revision, safe='')}"
        info = hub.ModelInfo(**_get_model_api(repository + at_revision, blobs=True).json())
        if info.gated:  # its files are listed for everyone
            _get_model_api(f"{repository}/auth-check")
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        if (cached := _cached(repository, revision)) is not None:
            return cached
        if isinstance(error, _NOT_FOUND_ERRORS) and not isinstance(error, hub_errors.GatedRepoError):
            at = f" at revision {revision!r}" if revision else ""
            raise UnknownRepositoryError(
                f"{repository!r} is no path here, and the Hub shows no such model{at}. Check the name, "
                "or run `hf auth login` if it is private."
            ) from error
        raise _failure(f"{repository!r} is no path here and is not in the cache, and it", error) from error
    sizes = {file.rfilename: file.size for file in info.siblings or ()}
    return _HubFolder(repository, revision, str(info.sha), sizes, stream)


def _get_model_api(path: str, **parameters: bool) -> "Response":
    """Sends the request that `HfApi` would, but has the client repeat it while the Hub is busy.

    A failed connection is not retried, so that the cache is used at once.
    """
    response = http_backoff(
        "GET",
        f"{hub.constants.ENDPOINT}/api/models/{path}",
        params=parameters,
        headers=build_hf_headers(),
        timeout=_TIMEOUT_SECONDS,
        retry_on_exceptions=(),
        retry_on_status_codes=_BUSY_STATUSES,
    )
    hf_raise_for_status(response)
    return response


class _Snapshot(LocalFolder):
    """One commit in the cache."""

    def file(self, name: str) -> File:
        return _of_commit(LocalFile(self.root / name), self.root.name)


class _HubFolder(Folder):
    """A repository at one commit, with the size of each of its files."""

    def __init__(
        self, repository: str, revision: str | None, commit: str, sizes: dict[str, int | None], stream: bool
    ) -> None:
        super().__init__(repository)
        self.commit = commit
        self.stream = stream
        self._revision = revision
        self._sizes = sizes
        self._cache_knows_revision = False

    def listed(self, subfolder: str = "") -> tuple[list[str], list[str]]:
        start = posixpath.join(subfolder, "")
        files = []
        folders = set()
        for name in self._sizes:
            if not name.startswith(start):
                continue
            child, slash, _ = name.removeprefix(start).partition("/")
            if slash:
                folders.add(child)
            else:
                files.append(child)
        return files, sorted(folders)

    def file(self, name: str) -> File:
        cached = hub.try_to_load_from_cache(self.name, name, revision=self.commit)
        if isinstance(cached, str):
            return _of_commit(LocalFile(cached), self.commit)
        return _of_commit(_HubFile(self, name, self._sizes[name]), self.commit)

    def read(self, name: str) -> bytes:
        if (self._sizes[name] or 0) <= MAX_JSON_BYTES:
            self.path(name)  # puts it in the cache, for use offline
        return super().read(name)

    def path(self, name: str) -> Path:
        def download(revision: str | None) -> Path:
            return Path(hub.hf_hub_download(self.name, name, revision=revision))

        with _failures_reported(f"{self.name}/{name}"):
            # A download by branch records in the cache which commit that means, for use offline.
            if not self._cache_knows_revision:
                path = download(self._revision)
                if self.commit in path.parts:
                    self._cache_knows_revision = True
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
        self._url = hub.hf_hub_url(folder.name, name, revision=folder.commit)
        self._location = self._url  # where the last request was redirected to
        self._local: LocalFile | None = None
        self._serves_ranges = False
        self._lock = threading.Lock()
        if self.downloads:
            self.gap = File.gap
            self.task_bytes = File.task_bytes
        if size is None:
            with _failures_reported(self.name):
                size = hub.get_hf_file_metadata(self._url, timeout=_TIMEOUT_SECONDS).size
        self.size = size or 0

    def read(self, ranges: Ranges) -> None:
        if self.downloads:
            self._downloaded().read(ranges)
        else:
            super().read(ranges)

    def peek(self, offset: int, nbytes: int) -> bytes:
        return b"".join(self.fetch(offset, offset + nbytes)) if nbytes else b""

    def check_unchanged(self) -> None:
        return  # a commit never changes

    def fetch(self, start: int, stop: int) -> Iterable[bytes]:
        with _failures_reported(self.name):
            data = None if self._local else self._range(start, stop)
        if data is None:  # it is here by now, or the server ignores ranges
            return [self._downloaded().peek(start, stop - start)]
        if len(data) != stop - start:
            raise self._cut_short()
        return [data]

    def _range(self, start: int, stop: int) -> bytes | None:
        """Requests the bytes `start:stop`. Returns None if the server ignores ranges."""
        range_header = {"Range": f"bytes={start}-{stop - 1}"}
        # The Hub redirects to a signed address, which serves further ranges until it expires and takes no token.
        location = self._location
        if location != self._url:
            with self._request(location, range_header) as response:
                if response.status_code == HTTPStatus.PARTIAL_CONTENT:
                    return self._partial_content(response)
        with self._request(self._url, build_hf_headers() | range_header) as response:
            return self._partial_content(response)

    def _partial_content(self, response: "Response") -> bytes | None:
        """Returns the body if it is the range that was asked for, and keeps the address that served it."""
        hf_raise_for_status(response)
        is_signed = "?" in str(response.url)
        self._location = str(response.url) if is_signed else self._url
        self._serves_ranges = response.status_code == HTTPStatus.PARTIAL_CONTENT
        return bytes(response.read()) if self._serves_ranges else None

    def _request(self, url: str, headers: dict[str, str]) -> contextlib.AbstractContextManager["Response"]:
        """Sends a GET request.

        The first response is streamed, since it may be the whole file. Later ones are read whole, so that the
        client asks again if one breaks off.
        """
        options: dict[str, Any] = {
            "headers": headers,
            "timeout": _TIMEOUT_SECONDS,
            "retry_on_status_codes": _BUSY_STATUSES,
        }
        if self._serves_ranges:
            return contextlib.nullcontext(http_backoff("GET", url, follow_redirects=True, **options))
        return http_stream_backoff("GET", url, follow_redirects=True, **options)

    def _downloaded(self) -> LocalFile:
        with self._lock:
            if self._local is None:
                self._local = LocalFile(self._folder.path(self._relative))
        if self._local.size != self.size:
            raise self._cut_short()
        return self._local


def _of_commit(file: File, commit: str) -> File:
    file.fingerprint = commit  # whether or not this host has it in its cache
    return file


def _cached(repository: str, revision: str | None) -> Folder | None:
    try:
        root = hub.snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[])
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HFValidationError):
        return None
    return _Snapshot(Path(root))


@contextlib.contextmanager
def _failures_reported(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        raise _failure(subject, error) from error


def _failure(subject: str, error: Exception) -> CheckpointError:
    if isinstance(error, hub_errors.GatedRepoError):
        return CheckpointError(f"{subject} is gated. Accept its terms on the Hub and run `hf auth login`.")
    return UnreachableError(f"{subject} could not be fetched from the Hub: {error}")
