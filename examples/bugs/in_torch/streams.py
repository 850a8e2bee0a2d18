"""Races between eager streams, and between a stream and the host."""

from typing import Any

import torch

import rtkernels.torch as rkt
from examples.bugs.in_torch.kernels import rms_norm


def _start() -> tuple[Any, Any, Any]:
    """Two streams, and a tensor that both may use."""
    main, side, x = torch.cuda.current_stream(), torch.cuda.Stream(), torch.ones(64, 128, device="cuda")
    side.wait_stream(main)
    return main, side, x


def missing_wait(fixed: bool) -> None:
    """A side stream reads what the main one has yet to write."""
    main, side, x = _start()
    x.mul_(2)
    if fixed:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        x.sum()
    main.wait_stream(side)


def missing_join(fixed: bool) -> None:
    """The main stream reads a side stream's result without waiting for it."""
    _, side, x = _start()
    with torch.cuda.stream(side):
        y = x @ x.T
    if fixed:
        side.synchronize()
    y.softmax(-1)
    torch.cuda.synchronize()


def overwritten_input(fixed: bool) -> None:
    """The next step's input is written while a side stream still reads this one's."""
    main, side, x = _start()
    with torch.cuda.stream(side):
        x.argmax(-1)
    if fixed:
        main.wait_stream(side)
    x.zero_()
    torch.cuda.synchronize()


def early_event(fixed: bool) -> None:
    """The event that a stream waits for was recorded one operator too soon."""
    main, side, x = _start()
    ready = main.record_event()
    x.add_(1)
    if fixed:
        ready.record(main)
    with torch.cuda.stream(side):
        ready.wait()
        x.exp()
    main.wait_stream(side)


def overlapping_views(fixed: bool) -> None:
    """Two streams each fill half the columns, and one takes a column too many."""
    main, side, x = _start()
    x[:, : 64 if fixed else 65].fill_(1)
    with torch.cuda.stream(side):
        x[:, 64:].fill_(2)
    main.wait_stream(side)


def no_record_stream(fixed: bool) -> None:
    """A tensor is dropped while a side stream reads it, and the allocator hands its memory out again."""
    main, side, x = _start()
    with torch.cuda.stream(side):
        x.sum()
    if fixed:
        x.record_stream(side)
    address, others = x.data_ptr(), list[Any]()
    del x
    while len(others) < 500 and not (others and 0 <= address - others[-1].data_ptr() < others[-1].nbytes):
        others.append(torch.zeros(64, 128, device="cuda"))
    main.wait_stream(side)


def triton_on_a_side_stream(fixed: bool) -> None:
    """A Triton kernel's output is read before it is written."""
    main, side, x = _start()
    out = torch.empty_like(x)
    with torch.cuda.stream(side):
        rms_norm[(len(x),)](x, out, 1e-6)
    x.sum()  # both only read it
    if fixed:
        main.wait_stream(side)
    out.sum()
    torch.cuda.synchronize()


def sampling_too_soon(fixed: bool) -> None:
    """Our sampler reads logits that torch is still scaling."""
    main, side, logits = _start()
    logits.div_(0.7)
    if fixed:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        rkt.sample_tokens(logits)
    main.wait_stream(side)


def reused_staging_buffer(fixed: bool) -> None:
    """The host refills a pinned buffer while its copy to the GPU is still queued."""
    staging, tokens = torch.zeros(8).pin_memory(), torch.zeros(2, 8, device="cuda")
    for step in range(2):
        staging.fill_(step)
        tokens[step].copy_(staging, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()
        while fixed and not copied.query():
            pass
    torch.cuda.synchronize()


def early_read_back(fixed: bool) -> None:
    """The host reads tokens whose copy hasn't arrived."""
    tokens = torch.arange(8, device="cuda").to("cpu", non_blocking=True)
    if fixed:
        torch.cuda.current_stream().synchronize()
    tokens.tolist()


BUGS = (
    missing_wait,
    missing_join,
    overwritten_input,
    early_event,
    overlapping_views,
    no_record_stream,
    triton_on_a_side_stream,
    sampling_too_soon,
    reused_staging_buffer,
    early_read_back,
)
