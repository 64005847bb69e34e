"""The distribution over the action vector: independent categorical heads, then a diagonal Gaussian.

Leading dimensions are arbitrary. Log-probabilities, entropies and divergences are summed over the heads.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from asyncrl.core.spaces import Spaces
from asyncrl.models.encoders import join

_MASKED_LOGIT = -1e9  # a logit that has probability 0 and, unlike -inf, keeps products with 0 finite
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_MAX_SQUASHED = 0.9999


class _Categoricals:
    """All the heads at once, padded to the widest: [..., heads, choices]."""

    def __init__(self, logits: Tensor, legal: Tensor) -> None:
        self.width = logits.shape[-2]
        self._legal = legal
        self._log_p = torch.where(legal, logits, _MASKED_LOGIT).log_softmax(-1)

    def sample(self, generator: torch.Generator | None) -> Tensor:
        uniform = torch.rand(self._log_p.shape, generator=generator, device=self._log_p.device).clamp_(min=1e-20)
        return (self._log_p - uniform.log_().neg_().log_()).argmax(-1).float()  # the Gumbel-max trick

    def mode(self) -> Tensor:
        return self._log_p.argmax(-1).float()

    def log_prob(self, actions: Tensor) -> Tensor:
        return self._log_p.gather(-1, actions.long().unsqueeze(-1)).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -(self._log_p.exp() * self._log_p).sum((-2, -1))

    def kl(self, other: Self) -> Tensor:
        return (self._log_p.exp() * (self._log_p - other._log_p)).sum((-2, -1))

    def log_probabilities(self) -> Tensor:
        return self._log_p

    def uniform(self) -> "_Categoricals":
        return _Categoricals(torch.zeros_like(self._log_p), self._legal)


class _Gaussian:
    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.width = mean.shape[-1]
        self._mean, self._log_std = mean, log_std

    def sample(self, generator: torch.Generator | None) -> Tensor:
        noise = torch.randn(self._mean.shape, generator=generator, device=self._mean.device)
        return torch.addcmul(self._mean, self._log_std.exp(), noise)

    def mode(self) -> Tensor:
        return self._mean

    def log_prob(self, actions: Tensor) -> Tensor:
        z = (actions - self._mean) / self._log_std.exp()
        return -(0.5 * z.square() + self._log_std + _HALF_LOG_2PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self._log_std + (0.5 + _HALF_LOG_2PI)).sum(-1)

    def kl(self, other: Self) -> Tensor:
        log_ratio = self._log_std - other._log_std
        z = (self._mean - other._mean) / other._log_std.exp()
        return (0.5 * ((2 * log_ratio).exp() + z.square() - 1) - log_ratio).sum(-1)


@dataclass(frozen=True)
class SquashedGaussian:
    """The tanh of a diagonal Gaussian, which has this `mean` and `log_std`."""

    mean: Tensor
    log_std: Tensor

    def sample(self, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """An action and its log-probability. Both have gradients, by reparameterisation."""
        noise = torch.randn(self.mean.shape, generator=generator, device=self.mean.device)
        unsquashed = torch.addcmul(self.mean, self.log_std.exp(), noise)
        return unsquashed.tanh(), self._log_prob(unsquashed, noise)

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def log_prob(self, actions: Tensor) -> Tensor:
        """An action at or beyond a bound counts as just inside it."""
        unsquashed = actions.clamp(-_MAX_SQUASHED, _MAX_SQUASHED).atanh()
        return self._log_prob(unsquashed, (unsquashed - self.mean) / self.log_std.exp())

    def _log_prob(self, unsquashed: Tensor, noise: Tensor) -> Tensor:
        size = unsquashed.abs()
        log_derivative = 2 * (math.log(2) - size - (1 + (-2 * size).exp()).log())  # of tanh, with no overflow
        return -(0.5 * noise.square() + self.log_std + _HALF_LOG_2PI + log_derivative).sum(-1)


@dataclass(frozen=True)
class Distribution:
    components: list[_Categoricals | _Gaussian]

    def sample(self, generator: torch.Generator | None) -> Tensor:
        return join([component.sample(generator) for component in self.components])

    def mode(self) -> Tensor:
        return join([component.mode() for component in self.components])

    def log_prob(self, actions: Tensor) -> Tensor:
        split_actions = actions.split([component.width for component in self.components], -1)
        return _add(
            [component.log_prob(action) for component, action in zip(self.components, split_actions, strict=True)]
        )

    def entropy(self) -> Tensor:
        return _add([component.entropy() for component in self.components])

    def kl(self, other: Self) -> Tensor:
        """KL(self || other)."""
        return _add([a.kl(b) for a, b in zip(self.components, other.components, strict=True)])  # type: ignore[arg-type]

    def symmetric_kl_from_uniform(self) -> Tensor:
        """The mean of both divergences between the categorical heads and a uniform choice of legal actions."""
        heads = self.components[0]
        assert isinstance(heads, _Categoricals)
        uniform = heads.uniform()
        return 0.5 * (heads.kl(uniform) + uniform.kl(heads))


class DistributionMaker(nn.Module):
    """Builds a `Distribution` from a parameter vector: logits, then means, then log standard deviations."""

    index: Tensor
    real: Tensor
    """[heads, choices]: False where a head is padded to the widest."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._choices = choices = spaces.action_choices
        self._logits, self._continuous = sum(choices), spaces.continuous_size
        self.size = self._logits + 2 * self._continuous
        padded_choices = range(max(choices, default=0))
        index = [sum(choices[:head]) + min(k, n - 1) for head, n in enumerate(choices) for k in padded_choices]
        self.register_buffer("index", torch.tensor(index, dtype=torch.int64), persistent=False)
        self.register_buffer("real", torch.tensor([[k < n for k in padded_choices] for n in choices]), persistent=False)

    def forward(self, parameters: Tensor, mask: Tensor | None) -> Distribution:
        components: list[_Categoricals | _Gaussian] = []
        if self._logits:
            components.append(self._categoricals(parameters, mask))
        if self._continuous:
            components.append(_Gaussian(*parameters[..., self._logits :].chunk(2, -1)))
        return Distribution(components)

    def describe(self, parameters: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """`logits` and `probabilities`, laid out as a mask is, and the `mean` and `stddev` of the Box elements."""
        described: dict[str, Tensor] = {}
        if self._logits:
            log_p = self._categoricals(parameters, mask).log_probabilities()
            logits = join([log_p[..., head, :n] for head, n in enumerate(self._choices)])
            described |= {"logits": logits, "probabilities": logits.exp()}
        if self._continuous:
            mean, log_std = parameters[..., self._logits :].chunk(2, -1)
            described |= {"mean": mean, "stddev": log_std.exp()}
        return described

    def _categoricals(self, parameters: Tensor, mask: Tensor | None) -> _Categoricals:
        return _Categoricals(self._pad(parameters), self.real if mask is None else self.real & self._pad(mask))

    def _pad(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.index).unflatten(-1, self.real.shape)


def _add(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
