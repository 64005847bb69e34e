"""Which episodes an evaluation counts."""


class Quota:
    """Episodes are numbered before they start. The first `episodes` count, or the fewest that fill a budget of `steps`.

    Whether an episode counts depends only on those numbered before it, never on its own length or on when it ends.
    """

    def __init__(self, episodes: int, steps: int | None = None) -> None:
        self._budget = steps
        self.most = steps or episodes
        """An upper bound on the number of episodes that count."""
        self._lengths: list[int] = []
        self._total = 0

    def counts(self, index: int) -> bool:
        """False is final. True is final once all the earlier episodes have ended."""
        return index < self.most

    def record(self, index: int, steps: int) -> None:
        """Add steps that episode `index` has played, whether or not it has ended."""
        if self._budget is None or not self.counts(index):
            return
        self._lengths += [0] * (index + 1 - len(self._lengths))
        self._lengths[index] += steps
        self._total += steps
        while self._total - self._lengths[-1] >= self._budget:
            self._total -= self._lengths.pop()
        if self._total >= self._budget:
            self.most = len(self._lengths)
