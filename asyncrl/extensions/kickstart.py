"""Kickstarting (Schmitt et al. 2018): the policy also imitates a teacher, on its own states, for a while."""

from torch import Tensor

from asyncrl.extensions.base import Extension
from asyncrl.extensions.batch import ExtensionBatch


class Kickstart(Extension):
    """The weight falls linearly to 0 over `teacher_steps`, so that the student can go on to surpass its teacher."""

    capturable = True

    def setup(self) -> None:
        assert self.config.teacher
        self.teacher = self.load_network(self.config.teacher)

    def loss(self, batch: ExtensionBatch) -> dict[str, Tensor]:
        teacher = self.teacher(batch)
        if teacher.policy and batch.policy:
            divergence = teacher.policy.kl(batch.policy)
        else:  # a Q learner or SAC is on one side or both
            divergence = -batch.log_prob(teacher.greedy_actions)
        weight = self.config.teacher_coeff * (1 - batch.steps / self.config.teacher_steps).clamp(min=0)
        agreement = (teacher.greedy_actions == batch.greedy_actions).all(-1)
        return {"loss": weight * divergence, "divergence": divergence, "agreement": agreement}

    def is_finished(self, steps: int) -> bool:
        return steps >= self.config.teacher_steps
