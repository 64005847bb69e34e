"""An auxiliary loss: the network also learns to predict something that the env knows and the policy never sees."""

import gymnasium
import numpy as np
import torch

import asyncrl


class PredictEnergy(asyncrl.Extension):
    info_keys = ("energy",)
    capturable = True

    def setup(self, weight=0.1):
        self.weight, self.head = weight, torch.nn.Linear(self.feature_size, 1)

    def loss(self, batch):
        error = self.head(batch.features).squeeze(-1) - batch["info/energy"]
        return {"loss": self.weight * error.square(), "error": error.abs()}


class WithEnergy(gymnasium.Wrapper):
    """CartPole, with the pole's potential energy in `info`, as a fraction of its range."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def reset(self, **arguments):
        obs, _ = self.env.reset(**arguments)
        return obs, self.energy(obs)

    def step(self, action):
        obs, *results, _ = self.env.step(action)
        return obs, *results, self.energy(obs)

    def energy(self, obs):
        return {"energy": (np.cos(obs[2]) - np.cos(0.21)) / (1 - np.cos(0.21))}


asyncrl.register_extension("energy", PredictEnergy)

if __name__ == "__main__":
    result = asyncrl.run(env=WithEnergy, extensions=["energy"], train_for_steps=60_000)
    print(f"It predicts the energy to within {result.summary['energy/error']:.2f}.")
