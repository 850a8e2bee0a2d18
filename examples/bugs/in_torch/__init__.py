"""Bugs planted in PyTorch programs, each with a fixed twin: `python -m examples.bugs.in_torch NAME [--fixed]`."""

from examples.bugs.in_torch import graphs, nans, streams

BUGS = {bug.__name__: bug for module in (streams, graphs, nans) for bug in module.BUGS}
