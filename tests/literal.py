"""The papers' formulas, written as slow sums over one agent's steps."""

import math


def _steps_of_episode(t, terminated, valid):
    """t and the later steps of its episode that the trajectory holds."""
    while t < len(valid) and valid[t]:
        yield t
        if terminated[t]:
            return
        t += 1


def _delta(t, values, rewards, terminated, gamma):
    return rewards[t] + (0 if terminated[t] else gamma * values[t + 1]) - values[t]


def gae(values, rewards, terminated, valid, gamma, lam):
    advantages = [
        sum(
            (gamma * lam) ** (k - t) * _delta(k, values, rewards, terminated, gamma)
            for k in _steps_of_episode(t, terminated, valid)
        )
        for t in range(len(rewards))
    ]
    return [value + advantage for value, advantage in zip(values, advantages, strict=False)], advantages


def vtrace(values, rewards, terminated, valid, gamma, lam, ratios):
    count = len(rewards)
    targets = [
        values[t]
        + sum(
            gamma ** (k - t)
            * math.prod(lam * min(1, ratios[i]) for i in range(t, k))
            * min(1, ratios[k])
            * _delta(k, values, rewards, terminated, gamma)
            for k in _steps_of_episode(t, terminated, valid)
        )
        for t in range(count)
    ]
    advantages = []
    for t in range(count):
        continues = t + 1 < count and valid[t + 1]
        next_value = lam * targets[t + 1] + (1 - lam) * values[t + 1] if continues else values[t + 1]
        advantage = min(1, ratios[t]) * (rewards[t] + (0 if terminated[t] else gamma * next_value) - values[t])
        advantages.append(advantage if valid[t] else 0)
    return targets, advantages
