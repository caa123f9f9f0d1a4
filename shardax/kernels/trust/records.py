"""What the checks have found, in a folder for each kind of GPU and set of versions.

A record is one small file that is replaced in one step, so any number of processes can share the folder.
It is a cache: what cannot be read is checked again, and what cannot be written lasts for the process.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import secrets
from importlib import metadata
from pathlib import Path

from jax._src.lib import cuda_versions

from shardax.aliases import Parsed
from shardax.kernels.problems import Device
from shardax.kernels.trust.cases import Case, Checked

_VERSION = 1
_COMPILERS = ("jax", "nvidia-cuda", "nvidia-cudnn", "nvidia-nv")  # the starts of the names of their packages


@dataclasses.dataclass(frozen=True)
class CheckResult:
    """The stored result of a case. `kind` is the name of the case's class, and `fields` are its arguments."""

    subject: str
    kind: str
    fields: dict[str, Parsed]
    checked: Checked

    @staticmethod
    def of(case: Case, checked: Checked) -> "CheckResult":
        """Returns the record of `case`."""
        return CheckResult(case.subject, type(case).__name__, _fields(case), checked)


class Records:
    """The records for a kind of GPU under the versions that are installed."""

    def __init__(self, device: Device, versions: dict[str, str]) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        stamp = _digest([_VERSION, device.name, device.architecture, device.cores, versions])
        self.folder = Path(cache, "shardax", "kernel-checks", stamp)
        self._known: dict[str, CheckResult] = {}

    def all(self) -> dict[str, CheckResult]:
        """Returns the records by `key_of` their case, with those that other processes have written by now."""
        with contextlib.suppress(OSError):
            for path in sorted(self.folder.glob("*.json")):
                if path.stem in self._known:
                    continue
                record = _read(path)
                if record is not None:
                    self._known[path.stem] = record
        return self._known

    def add(self, case: Case, checked: Checked) -> None:
        """Remembers how `case` went, in place of any earlier record of it."""
        key = key_of(case)
        self._known[key] = CheckResult.of(case, checked)
        partial = self.folder / f"{key}.{secrets.token_hex(8)}.partial"
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(dataclasses.asdict(self._known[key])), encoding="utf-8")
            partial.replace(self.folder / f"{key}.json")


def key_of(case: Case) -> str:
    """Returns a name for `case` that is the same in every process."""
    return _digest([type(case).__name__, _fields(case)])


@functools.cache
def installed_versions() -> dict[str, str]:
    """Returns the version of everything that a kernel's machine code depends on, our own source included."""
    versions: dict[str, str] = {}
    for package in metadata.distributions():
        name = (package.name or "").lower().replace("_", "-")
        if name.startswith(_COMPILERS) and name != "jaxtyping":
            versions.setdefault(name, package.version)
    for library in ("cuda_driver", "cuda_runtime", "cudnn"):  # which may come from the system
        with contextlib.suppress(AttributeError, RuntimeError):
            versions[library] = str(getattr(cuda_versions, f"{library}_get_version")())
    with contextlib.suppress(OSError):
        versions["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions["kernels"] = _digest([path.read_text(encoding="utf-8") for path in sources])
    return dict(sorted(versions.items()))


def _read(path: Path) -> CheckResult | None:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        checked = Checked(**stored["checked"])
        return CheckResult(**stored | {"checked": checked})
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _fields(case: Case) -> dict[str, Parsed]:
    assert dataclasses.is_dataclass(case)
    return dataclasses.asdict(case)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
