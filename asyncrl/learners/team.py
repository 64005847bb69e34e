"""Who a learner trains with."""

from torch import Tensor

from asyncrl.learners.optimizer import Adam


class Team:
    """A learner on its own.

    Every statistic of a batch and every gradient passes through here, so that learners which share a policy
    need only another implementation of these two methods.
    """

    def total(self, x: Tensor) -> Tensor:
        """x summed over the team."""
        return x

    def apply(self, optimizer: Adam, learning_rate: float) -> Tensor:
        """Apply the gradient that is in `optimizer`, and return its norm before clipping."""
        return optimizer.step(learning_rate)
