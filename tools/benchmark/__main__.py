"""Check, then time, rtkernels beside its peers. Each suite is saved as JSON, and drawn if matplotlib is installed."""

import argparse
import dataclasses
import importlib
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pynvml

from rtkernels import NoDeviceError
from rtkernels.jit import nvrtc
from rtkernels.runtime.device import get_device
from tools.benchmark import plot
from tools.benchmark.measure import ROOT, Peers, Row

SUITES = (
    "trees",
    "attention",
    "gqa",
    "logits",
    "kv",
    "layers",
    "recycle",
    "step",
    "generation",
    "dflash",
    "sglang",
    "host",
    "warmup",
    "debugging",
)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "benchmark", help="default: build/benchmark")
    parser.add_argument("--no-peers", action="store_true", help="leave out torch, CuPy and Triton")
    parser.add_argument("--redraw", action="store_true", help="print and draw the JSON in --out; needs no GPU")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for suite in args.suite:
        path = args.out / f"{suite}.json"
        if args.redraw:
            saved = json.loads(path.read_text())
            machine, rows = saved["machine"], [Row(**row) for row in saved["rows"]]
        elif len(args.suite) > 1:  # each in a new process, as earlier suites' streams would slow its launches
            words = ["--suite", suite, "--out", str(args.out.resolve()), *["--no-peers"] * args.no_peers]
            if status := subprocess.run([sys.executable, "-m", "tools.benchmark", *words], cwd=ROOT).returncode:
                return status
            continue
        else:
            try:
                machine, rows = _run(suite, Peers(not args.no_peers))
            except NoDeviceError as error:
                parser.error(f"{error}, and the benchmark needs a GPU")
            _save(path, machine, rows)
        print(f"\n{suite}: {', '.join(f'{name} {value}' for name, value in machine.items())}")
        _print(rows)
        if suite in plot.PANELS and importlib.util.find_spec("matplotlib"):
            plot.draw(suite, rows, machine["gpu"], path.with_suffix(".png"))
    return 0


def _run(suite: str, peers: Peers) -> tuple[dict[str, str], list[Row]]:
    machine = {"gpu": get_device().name, "nvrtc": nvrtc.version().split()[0], "python": sys.version.split()[0]}
    pynvml.nvmlInit()
    machine["driver"] = pynvml.nvmlSystemGetDriverVersion()
    rows = list(importlib.import_module(f"tools.benchmark.{suite}").rows(peers))
    machine |= {name: sys.modules[name].__version__ for name in ("torch", "cupy", "triton") if name in sys.modules}
    return machine, rows


def _save(path: Path, machine: dict[str, str], rows: list[Row]) -> None:
    measured = [{name: value for name, value in dataclasses.asdict(row).items() if name != "target"} for row in rows]
    rounded = json.loads(json.dumps(measured), parse_float=lambda text: round(float(text), 3))
    path.write_text(json.dumps({"machine": machine, "rows": rounded}, indent=1) + "\n")


def _print(rows: list[Row]) -> None:
    for group in dict.fromkeys(row.group for row in rows):
        print(f"{group:44} {'ours':>9} {'':3} {'target':>8} {'floor':>8}  peers")
        for row in (row for row in rows if row.group == group):
            target, floor = (f"{value:8.2f}" if value is not None else " " * 8 for value in (row.target, row.floor))
            remarks = [f"{name} {time:.1f}" for name, time in row.peers.items()] + [f"({row.note})"] * bool(row.note)
            missed = ["MISSED"] if row.target is not None and row.ours > row.target else []
            print(f"  {row.case:42} {row.ours:9.2f} {row.unit:3} {target} {floor}  {'  '.join(missed + remarks)}")


sys.exit(main())
