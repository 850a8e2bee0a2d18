"""A token is outside the table, which a device-side assert catches. `rtkernels watch` gives its message and line."""

import rtkernels as rk
from examples.bugs import fix_wanted, planted_kernel

if __name__ == "__main__":
    tokens, values = rk.to_device([1, 2, 7 if (fixed := fix_wanted(__doc__)) else 8, 3], "int32"), rk.empty(4)
    planted_kernel(__file__, "look_up", fixed).launch(1, 4, rk.empty(8).fill(1), 8, tokens, values)
    print(values.numpy())
