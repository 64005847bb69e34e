"""The maths of Q-learning. The last dimension is actions, atoms or quantiles, and the leading ones are arbitrary."""

import torch
from torch import Tensor
from torch.nn import functional

ILLEGAL = -1e30
"""The value of a masked action. Unlike -inf, it keeps products with 0 finite."""

_EPSILON = 1e-3


def rescale(x: Tensor) -> Tensor:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x (Pohlen et al. 2018), written so that it is smooth at 0."""
    return x / ((x.abs() + 1).sqrt() + 1) + _EPSILON * x


def unscale(y: Tensor) -> Tensor:
    """The inverse of `rescale`, written so that float32 loses nothing to cancellation."""
    b = 1 + 2 * _EPSILON
    root_minus_one = 2 * y / (b + (b * b + 4 * _EPSILON * y.abs()).sqrt())
    return root_minus_one * (root_minus_one.abs() + 2)


def epsilon_greedy(values: Tensor, epsilon: Tensor | float, generator: torch.Generator | None) -> Tensor:
    """The greedy action, or with probability `epsilon` a random one whose value is not `ILLEGAL`."""
    draws = torch.rand((*values.shape[:-1], values.shape[-1] + 1), generator=generator, device=values.device)
    any_legal = (draws[..., 1:] + (values > ILLEGAL)).argmax(-1)
    return torch.where(draws[..., 0] < epsilon, any_legal, values.argmax(-1))


def epsilon_ladder(envs: Tensor, count: int, base: float, span: float) -> Tensor:
    """A different epsilon for each env (Horgan et al. 2018)."""
    return base ** (1 + envs * (span / max(count - 1, 1)))


def td_loss(values: Tensor, targets: Tensor, huber: float) -> Tensor:
    """Half the squared error, which turns linear beyond `huber` if that is above 0."""
    if huber:
        return functional.huber_loss(values, targets, reduction="none", delta=huber)
    return 0.5 * (values - targets).square()


@torch.no_grad()
def project(shifted_atoms: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """C51's projection: split the mass at each shifted atom between the two atoms around it (Bellemare et al. 2017).

    `atoms` must be increasing, and need not be evenly spaced. Mass outside the support goes to the end atoms.
    """
    below = torch.bucketize(shifted_atoms, atoms[1:-1])
    upper_weight = ((shifted_atoms - atoms[below]) / atoms.diff()[below]).clamp(0, 1)
    mass = torch.zeros_like(probabilities).scatter_add_(-1, below, probabilities * (1 - upper_weight))
    return mass.scatter_add_(-1, below + 1, probabilities * upper_weight)


def quantile_loss(quantiles: Tensor, levels: Tensor, targets: Tensor, huber: float) -> Tensor:
    """Summed over the quantiles, averaged over the targets (Dabney et al. 2018). `targets` get no gradient."""
    errors = targets.detach().unsqueeze(-2) - quantiles.unsqueeze(-1)
    loss = td_loss(errors, torch.zeros_like(errors), huber) / huber if huber else errors.abs()
    return ((levels.unsqueeze(-1) - (errors < 0).float()).abs() * loss).mean(-1).sum(-1)


def sequence_priority(errors: Tensor, valid: Tensor, max_weight: float) -> Tensor:
    """[B] from [T, B]: a mix of the maximum and mean absolute valid errors (Kapturowski et al. 2019)."""
    abs_errors = torch.where(valid, errors.detach().abs(), 0)
    return torch.lerp(abs_errors.sum(0) / valid.sum(0).clamp(min=1), abs_errors.amax(0), max_weight)
