"""The paths below a data folder, through links."""

import os
from collections.abc import Iterable, Iterator

_NEVER_DATA = ("meta", "__MACOSX", "__pycache__")
_IN_A_RUN = ("run.json", "config.yaml")


def paths_below(folder: str, apart: Iterable[str]) -> Iterator[str]:
    """Unsorted, and outside the real paths in `apart`. A folder that is not entered ends in /."""
    return _walk(folder, set(apart))


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in visited:  # A link back up, or a second link to one folder.
        return
    visited.add(real)
    inner = []
    with os.scandir(folder) as scan:
        for child in scan:
            if child.is_dir():
                inner.append(child.path)
            else:
                yield child.path
    # Sorted, so that of two links to one folder the same one always names its files.
    for path in sorted(inner):
        yield from _walk(path, visited) if _may_hold_data(path) else [f"{path}/"]


def _may_hold_data(folder: str) -> bool:
    """A run's folder does not: its metrics look like data."""
    name = os.path.basename(folder)
    is_run = all(os.path.exists(f"{folder}/{file}") for file in _IN_A_RUN)
    return not (name.startswith(".") or name in _NEVER_DATA or is_run)
