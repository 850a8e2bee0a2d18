"""How other libraries name a stream, and how long that name is good for."""

from typing import Any

from rtkernels.runtime.driver import cu

LEGACY_HANDLE = 1
PER_THREAD_HANDLE = 2
"""It names a different stream in each thread."""


def read_stream(stream: Any) -> tuple[int, int | None, object]:
    """The handle, its GPU's number if known, and the object that keeps it valid, if one does."""
    if isinstance(stream, int | cu.CUstream) and not isinstance(stream, bool) and int(stream) >= 0:
        return int(stream), None, None
    if hasattr(stream, "cuda_stream"):
        handle, ordinal = stream.cuda_stream, getattr(stream, "device_index", None)
    elif hasattr(stream, "ptr") and hasattr(stream, "device_id"):
        handle, ordinal = stream.ptr, stream.device_id if stream.device_id >= 0 else None
    elif hasattr(stream, "__cuda_stream__"):
        handle, ordinal = stream.__cuda_stream__()[1], None
    else:
        raise TypeError(f"stream is {stream!r}; it should be a Stream, a torch or CuPy stream, or a raw handle")
    return handle, ordinal, stream if keeps_its_handle(stream) else None


def keeps_its_handle(stream: Any) -> bool:
    """torch never destroys its streams, and CuPy's last as long as their objects. Their wrappers of other libraries'
    streams promise nothing, and neither does an object that can be closed."""
    if hasattr(stream, "stream_id"):  # for torch's ExternalStream, that is the handle
        return bool(stream.stream_id != stream.cuda_stream) if hasattr(stream, "cuda_stream") else False
    return type(stream).__name__ != "ExternalStream" and not hasattr(stream, "close")
