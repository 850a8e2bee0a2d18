"""What the engines that run DFlash drafters share."""

from torch import Tensor

GREEDY_TEMPERATURE = 0.5


def draft_temperature(target_temperature: Tensor) -> Tensor:
    """A greedy target picks the drafter's favourite more often than its probability says, so the scores are sharpened:
    most at a target's temperature of 0, and not at all at 1."""
    return GREEDY_TEMPERATURE + (1 - GREEDY_TEMPERATURE) * target_temperature
