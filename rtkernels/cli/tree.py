"""Build trees from the drafts in a .npz file, and draw them."""

import argparse
import json
import math
import sys
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from rtkernels import RtkernelsWarning, Tree, build_tree
from rtkernels.dispatch.host import choose_device
from rtkernels.dispatch.operation import Array, integer
from rtkernels.ops.results import MAX_BUDGET, TREE_FIELDS

_REQUIRED = ("log_probs", "token_ids")
_KNOWN = (*_REQUIRED, "root_tokens")
_MAX_NUMBERS = 1 << 23
"""In each of the file's arrays, and in all the trees together. That keeps the command within 1 GiB."""

_UNREADABLE = (
    *(ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError),  # from NumPy
    *(EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        help="holds log_probs and token_ids, [B, L, K] or [L, K], and optional root_tokens; "
        f"up to {_MAX_NUMBERS:,} numbers each",
    )
    parser.add_argument("--budget", type=int, default=32, help="nodes beside the root (default: 32)")
    parser.add_argument("--row", type=int, help="only this draft of the batch")
    parser.add_argument("--device", help="cuda, cuda:N or cpu (default: the GPU if there is one)")


def run(args: argparse.Namespace) -> int:
    integer("--budget", args.budget, 0, MAX_BUDGET)
    arrays = _load(args.file)
    place = str(args.file)
    if args.row is not None:
        arrays, place = _one_draft(arrays, args.row), f"{args.file}, row {args.row}"
    drafts, nodes = math.prod(arrays["log_probs"].shape[:-2]), args.budget + 1
    most = _MAX_NUMBERS // (nodes * (len(TREE_FIELDS) + nodes // 32))  # a node has a mask bit for every other
    if drafts > most:
        raise ValueError(
            f"{args.file} has {drafts:,} drafts; at this budget the limit is {most:,}. Pick one with --row"
        )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RtkernelsWarning)
        gpu = choose_device(args.device)
    device = str(gpu or "cpu")
    described = (
        f"{device} ({gpu.name})" if gpu else f"cpu (the NumPy reference{', as there is no GPU' if caught else ''})"
    )
    try:
        tree = build_tree(budget=args.budget, device=device, **arrays)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{place}: {error}") from None

    if args.json:
        fields = {name: getattr(tree, name).tolist() for name in TREE_FIELDS}
        fields["scores"] = np.where(np.isinf(tree.scores), np.array(None), tree.scores).tolist()  # JSON has no -inf
        print(json.dumps({**fields, "max_depth": tree.max_depth, "device": device}))
        return 0
    print(f"Built on {described}. Each line: token, the path's probability, node number.")
    plain = not (sys.stdout.encoding or "").lower().startswith("utf")
    rows = (_row(tree, index) for index in range(drafts)) if tree.sizes.ndim else [tree]
    for index, row in enumerate(rows, args.row or 0):
        expected = float(np.exp(row.scores).sum())
        print(f"\nDraft {index}: {row.sizes} nodes, depth {row.depths.max()}, {expected:.2f} tokens expected a step")
        for line in _draw(row):
            print(line.translate(str.maketrans("├└│─█", "|`|-#")) if plain else line)
    return 0


def _load(path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise ValueError(f"{path} is a folder" if path.is_dir() else f"{path} doesn't exist")
    mend = "Save it with numpy.savez(path, log_probs=..., token_ids=...)"
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            start = file.read(6)
        kinds = {b"\x93N": "one .npy array", b"PK": "cut short or damaged", b"": "empty"}
        raise ValueError(f"{path} is {kinds.get(start[:2], 'not a .npz file')}. {mend}")
    try:
        archive = zipfile.ZipFile(path)
    except _UNREADABLE as error:
        raise ValueError(f"{path} is cut short or damaged ({error}). {mend}") from None
    with archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        others = _listed([name for name in members if name not in _KNOWN])
        if missing := [name for name in _REQUIRED if name not in members]:
            raise ValueError(
                f"{path} has no {' or '.join(missing)}; it holds {_listed([*members]) or 'nothing'}. {mend}"
            )
        arrays = {}
        for name in (name for name in _KNOWN if name in members):
            try:
                arrays[name] = _read_array(archive, members[name])
            except _UNREADABLE as error:
                raise ValueError(f"{path}: {name} can't be read: {error}") from None
    if others and "root_tokens" not in arrays:
        print(f"{path} has no root_tokens, so the roots are 0. Ignored: {others}", file=sys.stderr)
    elif ignored := _listed([name for name in members if name not in (*_KNOWN, *TREE_FIELDS)]):
        print(f"{path}: only {', '.join(_KNOWN)} are read. Ignored: {ignored}", file=sys.stderr)
    if arrays["log_probs"].dtype.kind == "V":
        raise ValueError(f"{path}: log_probs has lost its type, as bfloat16 does in a .npz; save it as float32")
    return arrays


def _listed(names: list[str]) -> str:
    return ", ".join(name if name.isprintable() else ascii(name) for name in names[:20]) + ", ..." * (len(names) > 20)


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """Its sizes are checked first, as a small file may unpack to any size."""
    limit = f"the limit is {_MAX_NUMBERS:,} numbers. Save fewer drafts"
    if member.file_size > 8 * _MAX_NUMBERS + 4096:
        raise ValueError(f"it unpacks to {member.file_size:,} bytes, and {limit}")
    with archive.open(member) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if math.prod(shape) * math.ceil(dtype.itemsize / 8) > _MAX_NUMBERS:
            raise ValueError(f"it is {dtype} of shape {list(shape)}, and {limit}")
        file.seek(0)
        return npy.read_array(file)


def _one_draft(arrays: dict[str, Array], row: int) -> dict[str, Array]:
    """Arrays that don't agree are left whole, for build_tree to say what is wrong."""
    shape, roots = arrays["log_probs"].shape, arrays.get("root_tokens", np.array(0))
    integer("--row", row, 0, shape[0] - 1 if len(shape) == 3 else 0)
    if len(shape) != 3 or arrays["token_ids"].shape != shape or roots.shape not in ((), shape[:1]):
        return arrays
    return {name: np.asarray(array[row]) if array.ndim else array for name, array in arrays.items()}


def _row(tree: Tree, index: int) -> Tree:
    return Tree(**{name: getattr(tree, name)[index] for name in TREE_FIELDS}, max_depth=tree.max_depth)


def _draw(tree: Tree) -> Iterator[str]:
    def below(node: int, indent: str) -> Iterator[tuple[str, int]]:
        child = tree.first_child[node]
        while child >= 0:
            last = tree.next_sibling[child] < 0
            yield f"{indent}{'└─' if last else '├─'} {tree.tokens[child]}", child
            yield from below(child, indent + ("   " if last else "│  "))
            child = tree.next_sibling[child]

    labels = [(f"{tree.tokens[0]} (root)", 0), *below(0, "")]
    width = max(len(label) for label, _ in labels)
    for label, node in labels:
        chance = math.exp(tree.scores[node])
        percent = f"{chance:8.2%}" if chance >= 1e-4 else f"{chance:8.1e}"
        yield f"{label:{width}} {percent} {'█' * round(chance * 10):10} #{node}"
