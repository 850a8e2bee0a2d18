"""The queue of releases, which any thread may run at any moment."""

import sys
import threading

import pytest

from rtkernels.runtime import cleanup
from rtkernels.runtime.device import get_device

pytestmark = pytest.mark.usefixtures("cuda")


def test_an_urgent_release_is_not_lost_wherever_the_queue_runs_while_it_is_deferred():
    device, ran = get_device(), threading.Event()

    def release():
        ran.set()
        return True

    def run_the_queue_at_each_line(frame, event, _):
        cleanup.run()
        return run_the_queue_at_each_line if frame.f_code is cleanup.defer.__code__ else None

    for _ in range(2):  # the pool defers one and the same trim again and again
        ran.clear()
        before = sys.gettrace()
        sys.settrace(run_the_queue_at_each_line)
        try:
            cleanup.defer(device, release, urgent=True)
        finally:
            sys.settrace(before)
        assert ran.wait(5)
