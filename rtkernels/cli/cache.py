"""List, verify, prune or clear the kernel cache."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from rtkernels import settings
from rtkernels.jit import cache
from rtkernels.jit.binary import DamagedEntryError, NewerEntryError

_ABANDONED_AFTER_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=("list", "verify", "prune", "clear"),
        help="prune removes damaged and long unused entries, and clear all. Neither touches a prebuilt folder",
    )
    parser.add_argument("--cache-dir", type=Path, metavar="D", help="only this folder")
    parser.add_argument("--days", type=float, default=30, help="prune what was last used longer ago (default: 30)")


def run(args: argparse.Namespace) -> int:
    if not args.days >= 0:
        raise ValueError(f"--days is {args.days}; it should be 0 or more")
    if args.cache_dir and not args.cache_dir.is_dir():
        raise ValueError(f"--cache-dir {args.cache_dir} is no folder")
    folder = args.cache_dir or settings.cache_dir()
    if args.action in ("prune", "clear"):
        removed = _remove(folder, None if args.action == "clear" else args.days)
        print(json.dumps({"removed": removed}) if args.json else f"Removed {len(removed)} files from {folder}")
        return 0

    folders = [folder] if args.cache_dir else dict.fromkeys([*settings.prebuilt_dirs(), folder])
    entries = [_inspect(path) for place in folders for path in cache.entries(place)]
    damaged = [entry for entry in entries if entry["state"] == "damaged"]
    if args.json:
        print(json.dumps({"entries": entries, "damaged": len(damaged)}))
    else:
        for entry in entries:
            if entry["state"] != "ok":
                print(f"{entry['path']}: {entry['problem']}")
            elif args.action == "list":
                print("{key:.12}  {arch:7} {bytes:9,} B  {kernel} ({file})".format(**entry))
        size = sum(entry["bytes"] for entry in entries) / 2**20
        print(f"{len(entries)} entries, {size:.1f} MiB, {len(damaged)} damaged, in {' and '.join(map(str, folders))}")
        if damaged:
            print("A damaged entry is compiled again when it is needed. `rtkernels cache prune` removes it.")
    return 1 if damaged and args.action == "verify" else 0


def _inspect(path: Path) -> dict[str, Any]:
    entry: dict[str, Any] = {"key": path.stem, "path": str(path), "bytes": 0}
    try:
        entry["bytes"] = path.stat().st_size
        binary = cache.read(path)
    except (DamagedEntryError, NewerEntryError, OSError) as error:
        return entry | {"state": "newer" if isinstance(error, NewerEntryError) else "damaged", "problem": str(error)}
    described = {"kernel": binary.entry, "file": binary.file, "arch": binary.arch, "compiler": binary.compiler}
    return entry | described | {"state": "ok"}


def _remove(folder: Path, days: float | None) -> list[str]:
    """With `days`, only what is damaged, abandoned or unused for that long."""

    def older(path: Path, seconds: float) -> bool:
        try:
            return time.time() - path.stat().st_mtime > seconds
        except FileNotFoundError:
            return False

    doomed = [path for path in cache.unfinished_writes(folder) if days is None or older(path, _ABANDONED_AFTER_SECONDS)]
    for path in cache.entries(folder):
        if days is None or older(path, days * 86400) or _inspect(path)["state"] == "damaged":
            doomed.append(path)
    doomed = [path for path in doomed if not path.is_dir()]
    for path in doomed:
        path.unlink(missing_ok=True)
    return [str(path) for path in doomed]
