"""Copies of the tensors and random generators that a step changes."""

import torch
from torch import Tensor

_TOLERANCE = 0.1
"""Relative to the change. Sums in another order differ in rounding, which adaptive optimisers and bf16 magnify."""
_ROUNDING = 1e-5


class Snapshot:
    def __init__(self) -> None:
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self.generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        """Each generator and its saved state."""

    def add_storage(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> None:
        if storage._cdata not in self._tensors:
            live = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
            self._tensors[storage._cdata] = live, live.clone()

    def add_generator(self, generator: torch.Generator | None, device: torch.device) -> None:
        generator = generator or default_generator(device)
        self.generators.setdefault(generator._cdata, (generator, generator.get_state()))  # type: ignore[attr-defined]

    def now(self) -> "Snapshot":
        """The same things, as they are now."""
        later = Snapshot()
        later._tensors = {key: (live, live.clone()) for key, (live, _) in self._tensors.items()}
        later.generators = {key: (live, live.get_state()) for key, (live, _) in self.generators.items()}
        return later

    def restore(self) -> None:
        for live, saved in self._tensors.values():
            live.copy_(saved)
        for generator, state in self.generators.values():
            generator.set_state(state)

    def matches(self, before: "Snapshot") -> bool:
        """Whether the live tensors have changed since `before` as these copies have."""
        return all(agrees(live, saved, before._tensors[key][1]) for key, (live, saved) in self._tensors.items())


def agrees(x: Tensor, expected: Tensor, start: Tensor | None = None) -> bool:
    """Whether x is `expected`, within a small part of the way from `start`. NaN and infinity count as 0."""

    def finite(values: Tensor) -> Tensor:
        return values.detach().double().nan_to_num(0, 0, 0)

    x, expected = finite(x), finite(expected)
    change = expected if start is None else expected - finite(start)
    return bool((x - expected).norm() <= _TOLERANCE * change.norm() + _ROUNDING * expected.norm())


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
