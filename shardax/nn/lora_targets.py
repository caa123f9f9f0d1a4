"""What the globs of `add_lora` pick: the sites to adapt, and the modules to train whole."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from shardax.errors import ConfigError, raise_all
from shardax.layouts.globs import Globs
from shardax.layouts.trees import dotted, flatten
from shardax.nn.selection import ALL_LAYERS
from shardax.nn.sites import Site


def matching_sites(sites: Mapping[str, Site], targets: Any) -> list[str]:
    """Returns the paths of the sites that `targets` match. A module's path stands for its own weights."""
    named: dict[str, list[str]] = {}
    for path, site in sites.items():
        for name in {path, dotted(site.keys[:-1])}:
            named.setdefault(name, []).append(path)
    matches = _matched(
        _globs(targets, "targets", 1), named, "The target", "linear, embedding, expert or custom layer"
    )
    return sorted({path for names in matches.values() for name in names for path in named[name]})


def weights_under(model: Any, modules: Any) -> list[str]:
    """Returns the paths of the parameters under the modules that the globs match."""
    under: dict[str, list[str]] = {}
    globs = _globs(modules, "modules_to_save", 0)
    for leaf in flatten(model)[0] if globs else ():
        for steps in (path.split(".") for path in (leaf.path, *leaf.aliases) if leaf.role == "parameter"):
            for count in range(1, len(steps)):
                under.setdefault(".".join(steps[:count]), []).append(".".join(steps))
    matches = _matched(globs, under, "In modules_to_save,", "module")
    return list(
        dict.fromkeys(path for found in matches.values() for module in found for path in under[module])
    )


def _globs(given: Any, name: str, least: int) -> list[str]:
    globs = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(globs) < least or not all(isinstance(glob, str) for glob in globs):
        raise ConfigError(f"{name} must be one or more globs such as '*.q_proj', but is {given!r}.")
    return globs


def _matched(globs: Sequence[str], paths: Collection[str], subject: str, kind: str) -> dict[str, list[str]]:
    """Returns the `paths` that each glob matches, if each matches any."""

    def matched(glob: str) -> list[str]:
        table = Globs({"*" if glob == ALL_LAYERS else glob: True})
        return [path for path in paths if table.get([path, path.removeprefix("params.")])]

    def unmatched(glob: str) -> ConfigError:
        known = f"such as {list(paths)[-1]!r}" if paths else "of which the model has none"
        hint = f" A glob matches the whole path: use '*.{glob}'." if matched(f"*.{glob}") else ""
        return ConfigError(f"{subject} {glob!r} matches no {kind}, {known}.{hint}")

    matches = {glob: matched(glob) for glob in globs}
    raise_all([unmatched(glob) for glob, found in matches.items() if not found])
    return matches
