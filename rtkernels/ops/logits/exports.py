"""New public names of this family."""

from rtkernels.ops.logits.penalize_logits import penalize_logits
from rtkernels.ops.logits.token_log_probs import token_log_probs

__all__ = ["penalize_logits", "token_log_probs"]
