"""rtkernels.formats for torch tensors."""

from typing import TYPE_CHECKING

from rtkernels import formats
from rtkernels.formats import SglangAccepted, SglangTree
from rtkernels.torch.frontend import operations_of

if TYPE_CHECKING:
    from rtkernels.formats import *  # noqa: F403
else:
    globals().update(operations_of(formats))
    __all__ = ["SglangAccepted", "SglangTree"]
    __all__ += operations_of(formats)
