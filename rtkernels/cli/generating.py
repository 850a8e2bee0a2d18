"""What the commands that run a transformers model share. Nothing here imports torch until one of them runs."""

import argparse
import importlib.util
from collections.abc import Iterable

from rtkernels.dispatch.operation import integer
from rtkernels.ops.recycle.build_tree_from_table import MAX_BUDGET as MAX_RECYCLING_BUDGET
from rtkernels.ops.results import MAX_BUDGET


def add_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument(
        "--drafter",
        default="recycle",
        metavar="D",
        help="mtp, or a drafter checkpoint's name or folder (default: recycle, which needs no weights)",
    )
    parser.add_argument(
        "--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help=f"default: {max_new_tokens}"
    )
    parser.add_argument("--no-thinking", action="store_true", help="ask the chat template for no reasoning")
    parser.add_argument("--device", help="cuda, cuda:N or cpu (default: the GPU if torch has one)")


def budget(text: str) -> int | str:
    """An argparse type."""
    if text != "auto" and not (text.isdecimal() and int(text) <= MAX_BUDGET):
        raise argparse.ArgumentTypeError(f"{text!r} should be auto, or an integer from 0 to {MAX_BUDGET}")
    return text if text == "auto" else int(text)


def check_arguments(args: argparse.Namespace, budgets: Iterable[int | str], *needed: str) -> None:
    for one in budgets:
        if one != "auto" and args.drafter == "recycle":
            integer("a budget of the recycling drafter", one, 0, MAX_RECYCLING_BUDGET)
    integer("--max-new-tokens", args.max_new_tokens, 1, 2**31 - 1)
    if missing := [name for name in ("torch", "transformers", *needed) if not importlib.util.find_spec(name)]:
        raise ValueError(
            f'it needs {" and ".join(missing)}: install the generate extra, as with pip install "CHECKOUT[generate]"'
        )
