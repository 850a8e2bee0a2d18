"""A barrier across more blocks than the GPU holds at once. `rtkernels watch --timeout 5` says so."""

import rtkernels as rk
from examples.bugs import fix_wanted, planted_kernel

if __name__ == "__main__":
    blocks = 8 if (fixed := fix_wanted(__doc__)) else 300  # an H100 holds 264 of this size
    arrived = rk.empty(1, "int32").fill(0)
    planted_kernel(__file__, "meet", fixed).launch(blocks, 1024, arrived, 8)
    print(arrived.numpy()[0], "blocks arrived")
