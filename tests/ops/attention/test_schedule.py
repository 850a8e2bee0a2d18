"""The host's choice between Hopper's two grouped-query kernels."""

import pytest

from rtkernels.ops.attention.schedule import Grid, Heads
from rtkernels.runtime.device import get_device


@pytest.mark.parametrize(
    ("requests", "nodes", "tokens", "ranks"),
    [
        (1, 16, 4096, 8),
        (1, 16, 8192, None),
        (1, 16, 64, 1),
        (1, 64, 2048, 6),
        (1, 64, 4096, None),
        (8, 16, 2048, 2),
        (1, 256, 2048, None),
        (17, 16, 64, None),
    ],
)
def test_short_tables_get_the_short_kernel_if_its_clusters_fit(many_sms, requests, nodes, tokens, ranks):
    grid = Grid.for_short(requests, nodes, Heads(32, 8), tokens, get_device())
    assert (grid and grid.splits) == ranks
