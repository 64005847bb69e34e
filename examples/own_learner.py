"""The sampler alone, with a learner of your own.

python examples/own_learner.py
"""

import asyncio

import torch

import asyncrl


async def main():
    async with asyncrl.Sampler(env="toy_discrete", seed=0, batch_size=256, train_for_steps=20_000) as sampler:
        optimizer = torch.optim.Adam(sampler.model.parameters(), lr=3e-3)
        async for batch in sampler:  # each field is [T + 1, B, ...], and the last timestep is only to bootstrap from
            now = sampler.evaluate(batch)
            target = batch["reward"][:-1] + 0.5 * ~batch["terminated"][:-1] * now["value"][1:].detach()
            error = target - now["value"][:-1]
            loss = error.square() - now["log_prob"][:-1] * error.detach()
            optimizer.zero_grad()
            loss[batch["valid"][:-1]].mean().backward()
            optimizer.step()
        print(f"It scores {sampler.metrics['score_mean']:.1f} of 1.")


if __name__ == "__main__":
    asyncio.run(main())
