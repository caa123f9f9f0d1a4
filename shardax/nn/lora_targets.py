"""What the globs of `add_lora` pick: the sites to adapt, and the modules to train whole."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from shardax.aliases import Tree
from shardax.errors import ConfigError, raise_all
from shardax.layouts.globs import Globs
from shardax.layouts.trees import dotted, flatten
from shardax.nn.selection import ALL_LAYERS
from shardax.nn.sites import Site


def matching_sites(
    sites: Mapping[str, Site],
    targets: str | Sequence[str],
    kind: str = "linear, embedding, expert or custom layer",
) -> list[str]:
    """Returns the paths of the sites that `targets` match. A module's path stands for its own weights.

    An error calls the sites by their `kind`.
    """
    named: dict[str, list[str]] = {}
    for path, site in sites.items():
        for name in {path, dotted(site.keys[:-1])}:
            named.setdefault(name, []).append(path)
    globs = _globs(targets, "targets")
    paths = set()
    for names in _matched(globs, named, "The target", kind).values():
        for name in names:
            paths.update(named[name])
    return sorted(paths)


def weights_under(model: Tree, modules: str | Sequence[str]) -> list[str]:
    """Returns the paths of the parameters under the modules that the globs match."""
    globs = _globs(modules, "modules_to_save", may_be_empty=True)
    if not globs:
        return []
    under = _parameters_by_module(model)
    paths = []
    for matches in _matched(globs, under, "In modules_to_save,", "module").values():
        for module in matches:
            paths += under[module]
    return list(dict.fromkeys(paths))


def _parameters_by_module(model: Tree) -> dict[str, list[str]]:
    """Returns for each module's path the paths of all parameters under it."""
    under: dict[str, list[str]] = {}
    leaves, _ = flatten(model)
    for leaf in leaves:
        if leaf.role != "parameter":
            continue
        for path in (leaf.path, *leaf.aliases):
            steps = path.split(".")
            for count in range(1, len(steps)):
                under.setdefault(".".join(steps[:count]), []).append(path)
    return under


def _globs(value: str | Sequence[str], name: str, *, may_be_empty: bool = False) -> list[str]:
    """Returns the argument `name` as a list of globs."""
    globs = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not (globs or may_be_empty) or not all(isinstance(glob, str) for glob in globs):
        raise ConfigError(f"{name} must be one or more globs such as '*.q_proj', but is {value!r}.")
    return globs


def _matched(globs: Sequence[str], paths: Collection[str], subject: str, kind: str) -> dict[str, list[str]]:
    """Returns the `paths` that each glob matches, and raises for the globs that match none."""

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
