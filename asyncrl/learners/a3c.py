"""A3C (Mnih et al. 2016): A2C's loss, summed over time, in replicas that share their weights."""

from torch import Tensor

from asyncrl.learners.actor_critic import ActorCriticAlgorithm, ActorCriticLearner
from asyncrl.learners.data.batches import Batch


class A3cLearner(ActorCriticLearner):
    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        mean, metrics = super().loss(batch)
        return mean * metrics["trained_steps"] / len(batch.state), metrics


class A3c(ActorCriticAlgorithm):
    learner = A3cLearner
    hogwild = True
