"""Build trees from the drafts in a .npz file, and draw them."""

import argparse
import json
import math
import sys
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rtkernels import RtkernelsWarning, Tree, build_tree
from rtkernels.dispatch.host import choose_device
from rtkernels.dispatch.operation import Array, integer
from rtkernels.ops.results import MAX_BUDGET, TREE_FIELDS

_REQUIRED = ("log_probs", "token_ids")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help="holds log_probs and token_ids, [B, L, K] or [L, K], and optional root_tokens"
    )
    parser.add_argument("--budget", type=int, default=32, help="nodes beside the root (default: 32)")
    parser.add_argument("--row", type=int, help="only this draft of the batch")
    parser.add_argument("--device", help="cuda, cuda:N or cpu (default: the GPU if there is one)")


def run(args: argparse.Namespace) -> int:
    integer("--budget", args.budget, 0, MAX_BUDGET)
    arrays = _load(args.file)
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
        raise ValueError(f"{args.file}: {error}") from None

    rows = dict(enumerate(_row(tree, b) for b in range(len(tree.sizes)))) if tree.sizes.ndim else {0: tree}
    if args.row is not None:
        tree = rows[integer("--row", args.row, 0, len(rows) - 1)]
        rows = {args.row: tree}
    if args.json:
        fields = {name: getattr(tree, name).tolist() for name in TREE_FIELDS}
        fields["scores"] = np.where(np.isinf(tree.scores), np.array(None), tree.scores).tolist()  # JSON has no -inf
        print(json.dumps({**fields, "max_depth": tree.max_depth, "device": device}))
        return 0
    print(f"Built on {described}. Each line: token, the path's probability, node number.")
    plain = not (sys.stdout.encoding or "").lower().startswith("utf")
    for index, row in rows.items():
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
    with np.load(path) as archive:
        if missing := [name for name in _REQUIRED if name not in archive]:
            raise ValueError(
                f"{path} has no {' or '.join(missing)}; it holds {', '.join(archive) or 'nothing'}. {mend}"
            )
        arrays = {}
        for name in (name for name in (*_REQUIRED, "root_tokens") if name in archive):
            try:
                arrays[name] = archive[name]
                if not isinstance(arrays[name], np.ndarray):
                    raise ValueError("it isn't .npy data")
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(f"{path}: {name} can't be read: {error}") from None
    if arrays["log_probs"].dtype.kind == "V":
        raise ValueError(f"{path}: log_probs has lost its type, as bfloat16 does in a .npz; save it as float32")
    return arrays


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
