"""A repository on the Hugging Face Hub as a folder. Headers are read in ranges; payloads are downloaded."""

import threading
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from shardax.errors import CheckpointError, UnreachableError
from shardax.io.files.file import File, LocalFile, Ranges
from shardax.io.files.folder import Folder, PathFolder

_TIMEOUT_SECONDS = 20


def hub_folder(repository: str, revision: str | None) -> Folder:
    """The repository at one commit. If the Hub does not answer, its copy in the cache."""
    try:
        info = hub.HfApi().model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)
    except (
        hub_errors.RepositoryNotFoundError,
        hub_errors.RevisionNotFoundError,
        hub_errors.HFValidationError,
    ) as error:
        at = f" at revision {revision!r}" if revision else ""
        raise CheckpointError(
            f"{repository!r} is no path here, and the Hub shows no such model{at}. Check the name, "
            "or run `hf auth login` if it is private."
        ) from error
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        cached = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
        if isinstance(cached, str) and any(Path(cached).parent.glob("*.safetensors")):
            return PathFolder(Path(cached).parent)
        raise UnreachableError(
            f"{repository!r} is no path here and is not in the cache, and the Hub cannot be reached: {error}"
        ) from error
    return _HubFolder(repository, revision, str(info.sha), [file.rfilename for file in info.siblings or ()])


class _HubFolder(Folder):
    def __init__(self, repository: str, revision: str | None, commit: str, names: list[str]) -> None:
        self.name, self.commit = repository, commit
        self._revision, self._names = revision, names

    def names(self) -> list[str]:
        return sorted(name for name in self._names if "/" not in name)

    def has(self, name: str) -> bool:
        return name in self._names

    def file(self, name: str) -> File:
        cached = hub.try_to_load_from_cache(self.name, name, revision=self.commit)
        return LocalFile(cached) if isinstance(cached, str) else _HubFile(self, name)

    def path(self, name: str) -> Path:
        try:
            # Asking by branch records in the cache which commit it means, for when the Hub is out of reach.
            if name == "config.json":
                path = Path(hub.hf_hub_download(self.name, name, revision=self._revision))
                if path.parent.name == self.commit:
                    return path
            return Path(hub.hf_hub_download(self.name, name, revision=self.commit))
        except Exception as error:
            raise _failure(f"{self.name}/{name}", error) from error


class _HubFile(File):
    """A file that is not in the cache yet. The first read of payload downloads it."""

    def __init__(self, folder: _HubFolder, name: str) -> None:
        self.name = f"{folder.name}/{name}"
        self._folder, self._relative = folder, name
        self._url = hub.hf_hub_url(folder.name, name, revision=folder.commit)
        self._local: LocalFile | None = None
        self._lock = threading.Lock()
        try:
            self.size = int(hub.get_hf_file_metadata(self._url, timeout=_TIMEOUT_SECONDS).size or 0)
        except Exception as error:
            raise _failure(self.name, error) from error

    def read(self, ranges: Ranges) -> None:
        with self._lock:
            if self._local is None:
                self._local = LocalFile(self._folder.path(self._relative))
        if self._local.size != self.size:
            raise self._cut_short()
        self._local.read(ranges)

    def peek(self, offset: int, nbytes: int) -> bytes:
        if self._local is not None or nbytes == 0:
            return super().peek(offset, nbytes) if nbytes else b""
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + nbytes - 1}"}
        try:
            request = hub.get_session().stream(
                "GET", self._url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            )
            with request as response:
                hf_raise_for_status(response)
                data = response.read() if response.status_code == 206 else None
        except Exception as error:
            raise _failure(self.name, error) from error
        if data is None:  # the server ignores ranges
            return super().peek(offset, nbytes)
        if len(data) != nbytes:
            raise self._cut_short()
        return data


def _failure(name: str, error: Exception) -> CheckpointError:
    if isinstance(error, hub_errors.GatedRepoError):
        return CheckpointError(f"{name} is gated. Accept its terms on the Hub and run `hf auth login`.")
    return UnreachableError(f"{name} could not be fetched from the Hub: {error}")
