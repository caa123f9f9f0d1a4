"""Replacing a folder so that the old one is kept until the new one is whole."""

from etils import epath


def replacement_of(path: epath.Path) -> epath.Path:
    """Where the new folder is from when it is whole until it has taken `path`."""
    return path.parent / f".{path.name}.new"


def finish_replacing(path: epath.Path) -> None:
    """Moves a whole replacement to `path`. It picks up wherever an earlier call was cut short."""
    new, old = replacement_of(path), path.parent / f".{path.name}.old"
    if new.exists():
        if path.exists():
            if old.exists():
                old.rmtree()
            path.rename(old)
        new.rename(path)
    if old.exists():
        old.rmtree()
