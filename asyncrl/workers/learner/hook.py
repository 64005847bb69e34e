"""What a learner worker does beside training."""

from typing import Any


class Hook:
    """The worker calls each method on all its hooks, in their order."""

    def on_start(self) -> None:
        """Once the worker and all its hooks are built."""

    def before_training(self) -> None:
        """Before each turn of training, which is one update or one trajectory received."""

    def after_training(self) -> None:
        """After each turn of training."""

    def after_step(self, timeout: float) -> None:
        """After each step of the worker, also once training is over."""

    @property
    def pending(self) -> bool:
        """Whether the worker must keep running although training is over."""
        return False

    def metrics(self) -> dict[str, Any]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Entries for the top level of a checkpoint."""
        return {}
