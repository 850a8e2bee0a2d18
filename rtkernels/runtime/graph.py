"""Capturing work into a CUDA graph, and replaying it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rtkernels.errors import CaptureError
from rtkernels.runtime import cleanup, driver
from rtkernels.runtime.driver import call, cu, relaxed_capture_mode
from rtkernels.runtime.stream import Stream, named_stream
from rtkernels.runtime.submit import Replay, captures, submit


class Graph:
    """What `capture` gives. It keeps alive every array that our captured work uses."""

    def __init__(self, stream: Stream, chosen: bool) -> None:
        self._stream, self._chosen = stream, chosen
        self._raw: Any = None
        self._work = Replay()

    def replay(self, stream: Any = None) -> None:
        """Launch the graph asynchronously: on `stream`, else the enclosing block's, else the one it was captured on.

        If the capture named none, it runs where an eager call on its arrays would.
        """
        if not self._work.args:
            raise CaptureError("the graph can't be replayed: its capture failed, or hasn't ended yet")
        footprint, device = self._work.footprint, self._stream._device
        on = named_stream(stream, device) or self._stream if self._chosen else footprint.stream(stream, device)
        submit(self._work, footprint, on)

    def _instantiate(self) -> None:
        self._work.footprint.drop_repeats()
        with relaxed_capture_mode():
            self._work.args = (call(cu.cuGraphInstantiate, self._raw, 0),)

    @cleanup.finalizer
    def __del__(self) -> None:
        if self._work.args:
            cleanup.defer_call(self._stream._device, cu.cuGraphExecDestroy, *self._work.args)
        if self._raw is not None:
            cleanup.defer_call(self._stream._device, cu.cuGraphDestroy, self._raw)


@contextlib.contextmanager
def capture(stream: Any = None) -> Iterator[Graph]:
    """Record the block's work instead of running it. With no stream named or enclosing, a new one is made.

    Other streams join with `side.wait(stream)`, and must come back with `stream.wait(side)` before the block ends.
    """
    chosen = named_stream(stream, None)
    on = chosen or Stream()
    if on.handle == 0:
        raise ValueError("stream is CUDA's default stream, which can't be captured; pass a Stream()")
    graph = Graph(on, chosen is not None)
    with on._device:
        if on._capturing():
            raise CaptureError("the stream is being captured already, and captures don't nest")
        # Relaxed, so that neither a first compile nor anyone's finalizer invalidates the capture.
        call(cu.cuStreamBeginCapture, on._raw, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        capture_id = on._capture_id() or 0
    captures[capture_id] = graph._work
    try:
        with on:
            yield graph
    finally:
        del captures[capture_id]
        with on._device:
            status, raw = cu.cuStreamEndCapture(on._raw)
        graph._raw = None if status else raw
    if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNJOINED:
        raise CaptureError("a stream joined the capture and didn't come back; end with stream.wait(side)", status.name)
    if status:
        raise driver.error(status, "the capture")
    with on._device:
        graph._instantiate()
