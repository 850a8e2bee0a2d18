"""Check, then time, rtkernels beside its peers. Each suite is saved as JSON, and drawn if matplotlib is installed."""

import argparse
import dataclasses
import importlib
import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import pynvml

from rtkernels import NoDeviceError
from rtkernels.jit import nvrtc
from rtkernels.runtime.device import get_device
from tools.benchmark import calls, plot
from tools.benchmark.measure import ROOT, Peers, Row

SUITES = (
    "trees",
    "attention",
    "gqa",
    "sparse",
    "logits",
    "kv",
    "layers",
    "recurrent",
    "quantized",
    "recycle",
    "step",
    "generation",
    "calls",
    "dflash",
    "sglang",
    "host",
    "warmup",
    "debugging",
)
_LIBRARIES = ("torch", "cupy", "triton")


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "benchmark", help="default: build/benchmark")
    parser.add_argument("--no-peers", action="store_true", help="leave out torch, CuPy, Triton and transformers")
    parser.add_argument("--redraw", action="store_true", help="print and draw the JSON in --out; needs no GPU")
    calls.add_arguments(parser)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if len(args.suite) > 1 and not args.redraw:
        return _run_apart(args.suite)
    for suite in args.suite:
        path = args.out / f"{suite}.json"
        print(f"\n{suite}", flush=True)
        if args.redraw:
            saved = json.loads(path.read_text())
            machine, rows = saved["machine"], [Row(**row) for row in saved["rows"]]
            groups = [row.group for row in rows]
            grouped = sorted(rows, key=lambda row: groups.index(row.group))
            for before, row in zip([None, *grouped], grouped, strict=False):
                _print(row, before)
        else:
            try:
                machine, rows = _machine(), []
            except NoDeviceError as error:
                parser.error(f"{error}, and the benchmark needs a GPU")
            for row in _measure(suite, args):  # a failure later on loses none
                _print(row, rows[-1] if rows else None)
                rows.append(row)
                machine |= {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
                _save(path, machine, rows)
        print(", ".join(f"{name} {value}" for name, value in machine.items()))
        if suite in plot.PANELS and importlib.util.find_spec("matplotlib"):
            plot.draw(suite, rows, machine["gpu"], path.with_suffix(".png"))
    return 0


def _run_apart(suites: Iterable[str]) -> int:
    """Each in a new process, as earlier suites' streams would slow its launches."""
    failed = False
    for suite in suites:
        status = subprocess.run([sys.executable, "-m", "tools.benchmark", *sys.argv[1:], "--suite", suite]).returncode
        if status == 2:  # a wrong call, as it would be for the rest
            return status
        failed |= status != 0
    return int(failed)


def _machine() -> dict[str, str]:
    machine = {"gpu": get_device().name, "nvrtc": nvrtc.version().split()[0], "python": sys.version.split()[0]}
    pynvml.nvmlInit()
    return machine | {"driver": pynvml.nvmlSystemGetDriverVersion()}


def _measure(suite: str, args: argparse.Namespace) -> Iterator[Row]:
    takes = args if suite in ("calls", "sglang") else Peers(not args.no_peers)
    yield from importlib.import_module(f"tools.benchmark.{suite}").rows(takes)


def _save(path: Path, machine: dict[str, str], rows: list[Row]) -> None:
    measured = [{name: value for name, value in dataclasses.asdict(row).items() if name != "target"} for row in rows]
    rounded = json.loads(json.dumps(measured), parse_float=lambda text: round(float(text), 3))
    path.write_text(json.dumps({"machine": machine, "rows": rounded}, indent=1) + "\n")


def _print(row: Row, before: Row | None) -> None:
    if before is None or before.group != row.group:
        print(f"{row.group:44} {'ours':>9} {'':5} {'target':>8} {'floor':>8}  peers")
    target, floor = (f"{value:8.2f}" if value is not None else " " * 8 for value in (row.target, row.floor))
    remarks = [f"{name} {time:.1f}" for name, time in row.peers.items()] + [f"({row.note})"] * bool(row.note)
    if row.target is not None and (row.ours < row.target if row.unit == calls.SPEED else row.ours > row.target):
        remarks.insert(0, "MISSED")
    print(f"  {row.case:42} {row.ours:9.2f} {row.unit:5} {target} {floor}  {'  '.join(remarks)}", flush=True)


sys.exit(main())
