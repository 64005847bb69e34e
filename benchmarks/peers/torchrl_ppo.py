"""TorchRL's PPO on `pong` or `cartpole`. It prints the frames trained on after each round of updates."""

import sys

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import ActorValueOperator, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value.functional import generalized_advantage_estimate
from vector_envs import ROLLOUT, WORK, make_envs, report

TASK = sys.argv[1]


class Envs(EnvBase):
    """The vector env resets itself, so TorchRL is never told that an episode ended. That is fastest."""

    def __init__(self):
        self._envs = envs = make_envs(TASK)
        super().__init__(batch_size=[n := envs.num_envs])
        obs = torch.from_numpy(envs.observation_space.sample())
        seen = {"observation": Unbounded(obs.shape, dtype=obs.dtype), "ended": Categorical(2, (n, 1), dtype=torch.bool)}
        self.observation_spec = Composite(seen, shape=[n])
        self.action_spec = Categorical(self._envs.single_action_space.n, (n,))
        self.reward_spec, self._never = Unbounded((n, 1)), torch.zeros(n, 1, dtype=torch.bool)

    def _reset(self, _):
        return TensorDict({"observation": self._envs.reset()[0], "ended": self._never}, self.batch_size)

    def _step(self, data):
        obs, rewards, terminated, truncated, _ = self._envs.step(data["action"].numpy())
        got = {"observation": obs, "reward": rewards[:, None].astype("float32"), "done": self._never}
        return TensorDict(got | {"ended": (terminated | truncated)[:, None]}, self.batch_size)

    def _set_seed(self, seed):
        pass


class Pixels(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
        layers = (part for layer in convolutions for part in (layer, nn.ReLU(True)))
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(True))

    def forward(self, x):
        return self.layers(x.contiguous(memory_format=torch.channels_last) / 255)


def head(outputs):
    if TASK == "pong":
        return nn.Linear(512, outputs)
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


if __name__ == "__main__":
    if TASK == "cartpole":
        torch.set_num_threads(1)
    envs, work = Envs(), WORK[TASK]
    trunk = TensorDictModule(Pixels() if TASK == "pong" else nn.Identity(), ["observation"], ["features"])
    logits = TensorDictModule(head(envs.action_spec.n), ["features"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    model = ActorValueOperator(trunk, actor, ValueOperator(head(1), ["features"]))
    # Given only the value head, the critic reads the features that the actor has just made.
    loss = ClipPPOLoss(model.get_policy_operator(), model.get_value_head(), functional=False)
    optimizer, steps = torch.optim.Adam(model.parameters(), 1e-4, fused=True), 0
    for data in Collector(envs, model, frames_per_batch=ROLLOUT * work["envs"]):
        with torch.no_grad():
            values, after = data["state_value"], data["next"]
            following = torch.cat((values[:, 1:], model(after[:, -1].select("observation"))["state_value"][:, None]), 1)
            data["advantage"], data["value_target"] = generalized_advantage_estimate(
                0.99, 0.95, values, following, after["reward"], after["ended"]
            )
        flat = data.exclude("next").reshape(-1)
        for chosen in torch.randperm(len(flat)).split(work["batch"]):
            terms = loss(flat[chosen])
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 4)
            optimizer.step()
            optimizer.zero_grad()
        report(TASK, steps := steps + len(flat))
