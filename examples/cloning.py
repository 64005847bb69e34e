"""Behaviour cloning from a file of demonstrations, then fine-tuning that does not lose what was cloned.

For the first steps the cloning loss outweighs all else, while the critic learns the cloned policy's values. Then its
weight fades, but not to 0, so the policy improves on the demonstrations while they still anchor it.
"""

import gymnasium
import numpy as np
import torch

import asyncrl


class Cloning(asyncrl.Extension):
    capturable = True

    def setup(self, file, cloning_steps=60_000, batch_size=256):
        with np.load(file) as demonstrations:
            self.register_buffer("obs", torch.tensor(demonstrations["obs"]), persistent=False)
            self.register_buffer("action", torch.tensor(demonstrations["action"]).float()[:, None], persistent=False)
        self.cloning_steps, self.batch_size = cloning_steps, batch_size

    def loss(self, batch):
        rows = torch.randint(len(self.obs), (1, self.batch_size), generator=batch.generator, device=self.obs.device)
        surprise = -batch.with_observations({"obs": self.obs[rows]}).log_prob(self.action[rows]).mean()
        weight = (10 * (2 - batch.steps / self.cloning_steps)).clamp(0.003, 10)
        return {"loss": weight * surprise, "surprise": surprise}


def record_demonstrations(file, episodes=20):
    """A simple rule that pushes the cart towards where the pole is falling. It lets the cart drift off the track."""
    env, pairs = gymnasium.make("CartPole-v1"), []
    for episode in range(episodes):
        obs, done = env.reset(seed=episode)[0], False
        while not done:
            pairs.append((obs, action := int(obs[3] > 0)))
            obs, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
    np.savez(file, obs=[obs for obs, _ in pairs], action=[action for _, action in pairs])
    return len(pairs) / episodes


asyncrl.register_extension("cloning", Cloning)

if __name__ == "__main__":
    print(f"The demonstrations score {record_demonstrations('demonstrations.npz'):.0f}.")
    settings = {"env": "CartPole-v1", "extensions": ["cloning"], "seed": 0}
    settings |= {"extension_kwargs": {"cloning": {"file": "demonstrations.npz"}}}
    # Sizes for the whole run, and not for its first limit. A lower rate leaves the clone some entropy to explore with.
    settings |= {"num_envs": 32, "batch_size": 512, "num_epochs": 4, "learning_rate": 1e-3}
    run = asyncrl.run(**settings, train_for_steps=60_000).run_dir
    cloned = asyncrl.evaluate_run(run, deterministic=True)["mean"]
    asyncrl.run(experiment=run.name, train_for_steps=400_000)  # this resumes it
    tuned = asyncrl.evaluate_run(run, deterministic=True)["mean"]
    print(f"Cloned, it scores {cloned:.0f}. Fine-tuned, it scores {tuned:.0f}.")
