"""An algorithm of your own: a one-step actor-critic for one discrete action.

python examples/own_algorithm.py
asyncrl train --plugin examples/own_algorithm.py --algo one_step --algo_kwargs '{"entropy": 0.02}' --env CartPole-v1
"""

import torch
from torch import nn

import asyncrl


class OneStep(asyncrl.Algorithm):
    def __init__(self, feature_size, action_space, config, entropy=0.01):
        super().__init__(feature_size, action_space, config)
        self.logits, self.value = nn.Linear(feature_size, action_space.n), nn.Linear(feature_size, 1)
        self.entropy = entropy

    def log_p(self, features, mask):
        logits = self.logits(features)
        return (logits if mask is None else logits.masked_fill(~mask, -1e9)).log_softmax(-1)

    def act(self, features, mask, generator):
        log_p = self.log_p(features, mask)
        action = log_p.argmax(-1, True) if generator is None else log_p.exp().multinomial(1, generator=generator)
        return {"action": action, "log_prob": log_p.gather(-1, action)[:, 0], "value": self.value(features)[:, 0]}

    def loss(self, features, batch):
        log_p, values = self.log_p(features[:-1], batch.get("action_mask")), self.value(features)[..., 0]
        log_prob = log_p.gather(-1, batch["action"].long())[..., 0]
        error = batch["reward"] + self.config.gamma * ~batch["terminated"] * values[1:].detach() - values[:-1]
        weight = torch.exp(log_prob - batch["log_prob"]).clamp(max=1)  # older weights chose the action
        entropy = -(log_p.exp() * log_p).sum(-1)
        loss = -log_prob * (weight * error).detach() + 0.5 * error.square() - self.entropy * entropy
        return {"loss": loss, "entropy": entropy}


asyncrl.register_algorithm("one_step", OneStep)

if __name__ == "__main__":
    result = asyncrl.run(
        algo="one_step", env="toy_discrete", seed=0, gamma=0.5, learning_rate=1e-2, train_for_steps=20_000
    )
    print(f"It scores {asyncrl.evaluate_run(result.run_dir, deterministic=True)['mean']:.1f} of 1.")
