"""How long it takes to compile everything."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from rtkernels.dispatch.registry import variants_for
from rtkernels.runtime.device import get_device
from tools.benchmark.measure import ROOT, Peers, Row


def rows(peers: Peers) -> Iterator[Row]:
    arch, two_cores = get_device().arch, ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    with tempfile.TemporaryDirectory() as folder:
        command = ["taskset", "-c", two_cores, sys.executable, "-m", "rtkernels.warmup", "--arch", arch]
        env = {**os.environ, "RTKERNELS_CACHE_DIR": folder, "RTKERNELS_PREBUILT_DIRS": ""}
        began = time.perf_counter()
        subprocess.run(command, cwd=ROOT, env=env, check=True, capture_output=True)
        yield Row(
            "warmup, 2 cores", f"{len(variants_for(arch))} kernels for {arch}", time.perf_counter() - began, "s", 90
        )
