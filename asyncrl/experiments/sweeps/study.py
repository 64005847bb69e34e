"""Optuna's sampler, pruner and importances. Each call builds a study in memory from the search's own record."""

import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from asyncrl.experiments.sweeps.search_record import SearchTrial
from asyncrl.experiments.sweeps.space import CHOICE, Dimension

_RANDOM_TRIALS, _UNPRUNED_TRIALS = 8, 3
_MIN_TRIALS_FOR_IMPORTANCE, _TOP_SHARE = 8, 0.25
# A failure, such as weights that became NaN, counts as the worst of the pruned trials, so the sampler avoids it.
_STATES = dict.fromkeys(("pruned", "failed"), TrialState.PRUNED)
_STATES |= {"finished": TrialState.COMPLETE, "running": TrialState.RUNNING}


class Study:
    def __init__(self, dimensions: Sequence[Dimension]) -> None:
        self._dimensions = dimensions
        self._distributions = {each.name: _distribution(each) for each in dimensions}

    def opening(self, index: int) -> dict[str, float]:
        """Point `index` of a Latin hypercube (McKay et al. 1979), which covers each range evenly. Then it is empty."""
        if index >= _RANDOM_TRIALS:
            return {}
        strata = {x.name: random.Random(x.name).sample(range(_RANDOM_TRIALS), _RANDOM_TRIALS) for x in self._dimensions}
        return {x.name: x.coordinate_at((strata[x.name][index] + 0.5) / _RANDOM_TRIALS) for x in self._dimensions}

    def propose(self, trials: Sequence[SearchTrial], seed: int) -> dict[str, float]:
        """The coordinates of the next trial, from a tree-structured Parzen estimator (Bergstra et al. 2011)."""
        with _quiet():
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS, seed=seed, multivariate=True, constant_liar=True
            )
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials(map(self._frozen, trials))
            drawn = study.ask(self._distributions).params
        return {each.name: each.rounded(drawn[each.name]) for each in self._dimensions}

    def should_prune(self, trials: Sequence[SearchTrial], trial: SearchTrial, warmup: int) -> bool:
        """Whether its best score so far is below the median of the finished trials at its latest stage."""
        with _quiet():
            study = optuna.create_study(direction="maximize")
            study.add_trials(self._frozen(other) for other in trials if other.state == "finished")
            return optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, warmup).prune(study, self._frozen(trial))

    def importance(self, ranked: Sequence[SearchTrial]) -> dict[str, float]:
        """PED-ANOVA (Watanabe et al. 2023). It needs only the trials' order, so pruned ones count too."""
        if len(ranked) < _MIN_TRIALS_FOR_IMPORTANCE:
            return {}
        with _quiet():
            study = optuna.create_study(direction="minimize")
            study.add_trials(
                optuna.create_trial(params=trial.coordinates, distributions=self._distributions, value=rank)
                for rank, trial in enumerate(ranked)
            )
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_TOP_SHARE)
            shares: Mapping[str, float] = optuna.importance.get_param_importances(study, evaluator=evaluator)
        return {name: float(share) for name, share in shares.items()}

    def _frozen(self, trial: SearchTrial) -> FrozenTrial:
        scores = {index + 1: score for index, score in enumerate(trial.curve) if score is not None}
        return optuna.create_trial(
            state=_STATES[trial.state],
            params=trial.coordinates,
            distributions=self._distributions,
            value=trial.score if trial.state == "finished" else None,
            intermediate_values={} if trial.state == "failed" else scores,
        )


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.kind == CHOICE:
        return CategoricalDistribution(dimension.extremes())
    low, high = dimension.values
    return (IntDistribution if dimension.whole else FloatDistribution)(low, high, log=dimension.kind == "loguniform")


@contextmanager
def _quiet() -> Iterator[None]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        yield
