"""Folders of compiled kernels, one file an entry.

There are no locks. An entry is written under a private name and renamed into place, so a reader sees all of it or
none, and processes that start cold together each compile and the last rename wins.
"""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from rtkernels import settings
from rtkernels.errors import RtkernelsWarning
from rtkernels.jit.binary import Binary, DamagedEntryError, NewerEntryError

_ENTRY = re.compile(r"[0-9a-f]{32}\.rtk")
_UNFINISHED = re.compile(r"[0-9a-f]{32}\.[0-9a-f]{16}\.tmp")

_warned: set[Path] = set()


def entry_path(folder: Path, key: str) -> Path:
    return folder / f"{key}.rtk"


def read(path: Path) -> Binary:
    if path.exists() and not path.is_file():  # reading a pipe would wait for ever
        raise DamagedEntryError("it is no ordinary file")
    binary = Binary.from_bytes(path.read_bytes())
    if binary.key != path.stem:
        raise DamagedEntryError(f"it holds the entry {binary.key}")
    return binary


def load(folder: Path, key: str) -> Binary | None:
    """The entry, or None if it is absent or unusable."""
    try:
        return read(entry_path(folder, key))
    except (OSError, DamagedEntryError, NewerEntryError):
        return None


def store(folder: Path, binary: Binary) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / f"{binary.key}.{os.urandom(8).hex()}.tmp"
    try:
        unfinished.write_bytes(binary.to_bytes())
        unfinished.replace(entry_path(folder, binary.key))
    finally:
        unfinished.unlink(missing_ok=True)


def find(key: str) -> Binary | None:
    """Search the prebuilt folders, then the user's cache."""
    if binary := find_prebuilt(key):
        return binary
    folder = settings.cache_dir()
    if binary := load(folder, key):
        mark_used(folder, key)
    return binary


def find_prebuilt(key: str) -> Binary | None:
    return next(filter(None, (load(folder, key) for folder in settings.prebuilt_dirs())), None)


def has_prebuilt() -> bool:
    return any(any(folder.glob("*.rtk")) for folder in settings.prebuilt_dirs())


def mark_used(folder: Path, key: str) -> None:
    """`cache prune` goes by the modification time."""
    with contextlib.suppress(OSError):
        os.utime(entry_path(folder, key))


def remember(binary: Binary) -> None:
    """Store in the user's cache. If that fails, warn once and go on."""
    folder = settings.cache_dir()
    try:
        store(folder, binary)
    except OSError as error:
        if folder not in _warned:
            _warned.add(folder)
            warnings.warn(
                f"can't write the kernel cache in {folder} ({error.strerror}), so each new process will compile "
                "again. Set RTKERNELS_CACHE_DIR to a writable folder with room.",
                RtkernelsWarning,
                stacklevel=2,
            )


def entries(folder: Path) -> Iterator[Path]:
    return _matching(folder, _ENTRY)


def unfinished_writes(folder: Path) -> Iterator[Path]:
    return _matching(folder, _UNFINISHED)


def _matching(folder: Path, name: re.Pattern[str]) -> Iterator[Path]:
    """Only files that we named are ours to list or delete: the folder may be shared with others."""
    if folder.exists():
        yield from sorted(path for path in folder.iterdir() if name.fullmatch(path.name))
