"""Whole calls, as a user feels them.

First times count here, so each job has a new process: it finds nothing compiled, planned or allocated by another, and
its failure harms no other. The processes start together, to share the wait for their imports, and then take turns.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import pkgutil
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from tools.benchmark.measure import Row

SPEED = "tok/s"
"""The one unit of which more is better."""

GROUPS = {
    "real": ["calls_real:default", "calls_real:plain"],
    "first-token": ["calls_latency:first_token"],
    "shapes": ["calls_latency:new_shapes", "calls_latency:mixed_calls"],
    "memory": ["calls_memory:uneven_batch"],
    "window": ["calls_memory:sliding_window"],
    "refill": ["calls_real:refill"],
    "chat": ["calls_chat:chat_turn"],
    "processor": ["calls_real:host_processor"],
}
"""Each group's jobs: functions from the command's options to rows."""
_PEERS = ["calls_real:compiled"]
_NEED_PROMPTS = ("real", "refill", "processor")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options = parser.add_argument_group("the calls suite")
    options.add_argument("--group", nargs="+", choices=GROUPS, default=list(GROUPS), help="default: all")
    options.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="Spec-Bench's question.jsonl, for real, refill, processor and the sglang suite",
    )
    options.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name or a folder, for the same (default: %(default)s)",
    )


def rows(args: argparse.Namespace) -> Iterator[Row]:
    jobs = []
    for group in args.group:
        if group in _NEED_PROMPTS and not (args.prompts and args.prompts.is_file()):
            print(f"skipped {group}: --prompts should name Spec-Bench's question.jsonl", flush=True)
        else:
            jobs += GROUPS[group]
    if "calls_real:default" in jobs and not args.no_peers:
        jobs += _PEERS  # last, as they take longest
    yield from _in_turns(jobs, args)


def _in_turns(jobs: Sequence[str], args: argparse.Namespace) -> Iterator[Row]:
    context, workers, failed = multiprocessing.get_context("spawn"), [], []
    with contextlib.ExitStack() as stack:  # closing a pipe ends a worker that still waits
        for job in jobs:
            ours, theirs = context.Pipe()
            with theirs:
                (process := context.Process(target=_work, args=(job, args, theirs), name=job)).start()
            workers.append((process, stack.enter_context(ours)))
        importlib.import_module("torch")  # for its version to be saved
        for _, pipe in workers:
            pipe.poll(None)  # until it is ready, or dead
        for process, pipe in workers:
            with contextlib.suppress(EOFError, ConnectionError):
                pipe.recv()
                pipe.send("go")
                while True:
                    yield pipe.recv()
            process.join()
            if process.exitcode:
                failed.append(process.name)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


def _work(job: str, args: argparse.Namespace, pipe: Connection) -> None:
    measure = pkgutil.resolve_name(f"tools.benchmark.{job}")
    importlib.import_module("transformers.models.llama.modeling_llama")  # and with it most of what any model imports
    pipe.send("ready")
    pipe.recv()
    for row in measure(args):
        pipe.send(row)
