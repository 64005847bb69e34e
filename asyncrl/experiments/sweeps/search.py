"""The schedule of a search: it draws trials, prunes those that lag, repeats those that lead, and keeps best.yaml."""

import itertools
import json
import logging
import shlex
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ruamel.yaml import YAML

from asyncrl.config.command_settings import SweepSettings
from asyncrl.config.plain_values import encode_settings
from asyncrl.config.resume import LOCATION_SETTINGS
from asyncrl.core import log
from asyncrl.core.errors import RunError, SettingsError, require_extra
from asyncrl.experiments.sweeps.grid import SearchSpace
from asyncrl.experiments.sweeps.local_executor import TrialExit
from asyncrl.experiments.sweeps.planning import CheckedTrial, SweepResources, check_each
from asyncrl.experiments.sweeps.schedule import describe_failure
from asyncrl.experiments.sweeps.search_checks import check_space, default_coordinates, resumable_record, without_name
from asyncrl.experiments.sweeps.search_record import SearchTrial, State
from asyncrl.experiments.sweeps.space import CHOICE
from asyncrl.runner.monitoring.display import number
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.metrics import read_metrics
from asyncrl.system.files import replacing

logger = logging.getLogger(__name__)

_STAGES, _WARMUP_STAGES = 20, 5
"""Trials are compared at each twentieth of the limit, from the first quarter on."""
_MAX_DRAWS, _LINES_READ = 50, 400


class Search:
    def __init__(self, space: SearchSpace, folder: Path, resources: SweepResources, options: SweepSettings) -> None:
        require_extra("optuna", "search", "A search")
        from asyncrl.experiments.sweeps.study import Study

        self._space, self._folder, self._resources, self._options = space, folder, resources, options
        self._study, self._record = Study(space.dimensions), resumable_record(space, folder)
        examples = check_space(space, folder, resources)
        for trial in self._record.trials:
            if trial.state == "failed":  # the cause may be gone, as with a lost machine
                trial.state = "running"
        self._interrupted = deque(trial for trial in self._record.trials if trial.state == "running")
        self._waiting: deque[CheckedTrial] = deque()
        self._runs: dict[str, tuple[SearchTrial, list[CheckedTrial]]] = {}
        """For each run that is waiting or training, its trial and all the runs of that."""
        self._bytes_read: dict[str, int] = {}
        self._refusal: str | None = None
        self._trials_left = len(self._interrupted) + max(space.budget - len(self._record.trials), 0)
        self.runs_left = self._trials_left * len(space.template.seeds)
        self.nbytes = max(run.plan.nbytes for run in examples)

    def overview(self) -> str:
        done = len(self._record.trials) - len(self._interrupted)
        return f"A search of {done + self._trials_left} trials in {self._folder}, {done} of them done."

    def listing(self) -> Iterator[str]:
        for each in self._space.dimensions:
            yield f"{each.name}: {each.kind} {json.dumps(each.values)}" + (", whole numbers" if each.whole else "")

    def next_run(self) -> CheckedTrial | None:
        while not (self._waiting or self._refusal):
            if self._interrupted:
                self._resume(self._interrupted.popleft())
            elif len(self._record.trials) < self._space.budget:
                self._draw()
            else:
                break
        return self._waiting.popleft() if self._waiting else None

    def should_stop(self, run: CheckedTrial) -> bool:
        trial, runs = self._runs[run.name]
        size = run.folder.metrics.stat().st_size if run.folder.metrics.exists() else 0
        if trial.state == "running" and size != self._bytes_read.get(run.name):
            self._bytes_read[run.name] = size
            if _extend_curve(trial, runs) and self._lags(trial):
                self._end(trial, runs, "pruned")
        return trial.state != "running"

    def ended(self, run: CheckedTrial, result: TrialExit) -> None:
        trial, runs = self._runs.pop(run.name)
        if trial.state != "running":
            trial.steps = _steps(runs)  # with those that it took until it stopped
            self._save()
        elif result.status:
            logger.info(describe_failure(run, result))
            self._end(trial, runs, "failed")
        elif not any(other.name in self._runs for other in runs):
            self._end(trial, runs, "finished")

    def conclude(self) -> None:
        if self._refusal:
            raise SettingsError(self._refusal)
        if not (finished := self._record.finished()):
            raise RunError(
                "No trial finished with a score. The same command tries them again. "
                "If the fix is to change a setting, also give another --experiment."
            )
        best = finished[0]
        logger.info(self._record.summary())
        logger.info(f"The best is {best.name}, with a score of {number(best.score)}: {_describe(best.values)}.")
        logger.info(f"To train it: {shlex.join(['asyncrl', 'train', '--config', str(self._write_best(best))])}")

    def _draw(self) -> None:
        """Add a trial. A point that is not valid, or was tried before, costs nothing and is drawn again."""
        trials, space = self._record.trials, self._space
        name, problem = f"trial_{len(trials):03d}", None
        for coordinates in self._candidates():
            if any(coordinates == other.coordinates for other in trials):
                continue
            runs, problem = self._check(coordinates, name)
            if runs:
                values = {each.name: each.value_at(coordinates[each.name]) for each in space.dimensions}
                trial = SearchTrial(name, coordinates, values, seeds=len(runs), settings=_training_settings(runs[0]))
                trials.append(trial)
                self._save()
                logger.info(f"{name} has {_describe(values)}.")
                self._queue(trial, runs)
                return
        if problem and not all(each.kind == CHOICE for each in space.dimensions):
            self._refusal = f"{_MAX_DRAWS} draws in a row were not valid. List valid values with choice. {problem}"
        else:
            logger.info(f"No new valid combination was found, so the search ends at {len(trials)} trials.")
            self._space = SearchSpace(space.template, space.dimensions, len(trials))

    def _candidates(self) -> Iterator[dict[str, float]]:
        trials, dimensions = self._evidence(), self._space.dimensions
        start = self._study.opening(len(trials) - 1) if trials else default_coordinates(self._space, self._resources)
        for attempt in range(_MAX_DRAWS):
            # Later attempts are random, as the estimator would keep proposing the same few choices.
            known = trials if attempt < _MAX_DRAWS // 10 else []
            yield self._study.propose(known, _MAX_DRAWS * len(trials) + attempt) | ({} if attempt else start)
        if all(each.kind == CHOICE for each in dimensions):  # chance may miss the last few combinations
            combinations = itertools.product(*(each.extremes() for each in dimensions))
            for values in itertools.islice(combinations, len(trials) + _MAX_DRAWS):
                yield {each.name: value for each, value in zip(dimensions, values, strict=True)}

    def _resume(self, trial: SearchTrial) -> None:
        runs, self._refusal = self._check(trial.coordinates, trial.name, trial.seeds)
        if runs:
            self._queue(trial, runs)

    def _check(
        self, coordinates: Mapping[str, float], name: str, min_seeds: int = 1
    ) -> tuple[list[CheckedTrial], str | None]:
        """A trial's runs, or else why it cannot run."""
        with log.captured():  # `check_space` has shown the notes
            try:
                runs, problems = check_each(
                    self._space.trials(coordinates, name, min_seeds), self._folder, self._resources
                )
            except SettingsError as error:
                runs, problems = [], [str(error)]
        return ([], without_name(problems[0])) if problems else (runs, None)

    def _queue(self, trial: SearchTrial, runs: list[CheckedTrial]) -> None:
        unfinished = [run for run in runs if not run.finished]
        self._waiting += unfinished
        self._runs |= {run.name: (trial, runs) for run in unfinished}
        if not unfinished:
            self._end(trial, runs, "finished")

    def _lags(self, trial: SearchTrial) -> bool:
        worth_stopping = self._options.prune and len(trial.curve) < _STAGES - 1 and trial.curve[-1] is not None
        return worth_stopping and self._study.should_prune(self._evidence(), trial, _WARMUP_STAGES)

    def _evidence(self) -> list[SearchTrial]:
        """The trials as the study should see them. One that is being repeated has finished once."""
        return [
            replace(trial, state="finished") if trial.state == "running" and trial.score is not None else trial
            for trial in self._record.trials
        ]

    def _needs_more_seeds(self, trial: SearchTrial) -> bool:
        """The best of many noisy scores is partly luck. The first trial has the defaults to beat."""
        leads = all((trial.score or 0) > (other.score or 0) for other in self._record.finished())
        return trial.seeds < self._options.best_seeds and (leads or trial is self._record.trials[0])

    def _repeat(self, trial: SearchTrial) -> None:
        trial.seeds = self._options.best_seeds
        self._save()
        logger.info(f"{trial.name} scored {number(trial.score)}. It goes on to {trial.seeds} seeds in all.")
        self._resume(trial)

    def _end(self, trial: SearchTrial, runs: list[CheckedTrial], state: State) -> None:
        if state == "finished":
            _extend_curve(trial, runs)
            scores = [_scores(run)[-1][1] for run in runs]
            if None in scores:
                logger.info(f"{trial.name} has no score, since no episode or evaluation ended. Raise the limit.")
                state = "failed"
            else:
                trial.score = fmean(score for score in scores if score is not None)
                if self._needs_more_seeds(trial):
                    return self._repeat(trial)
        elif state == "pruned":
            trial.score = trial.curve[-1]
        trial.state, trial.steps = state, _steps(runs)
        self._waiting = deque(run for run in self._waiting if self._runs[run.name][0] is not trial)
        self._record.importance = self._study.importance(self._record.ranked())
        self._save()
        if finished := self._record.finished():
            self._write_best(finished[0])
        done = sum(other.state != "running" for other in self._record.trials)
        where = f" at {len(trial.curve) / _STAGES:.0%} of the limit" if state == "pruned" else ""
        score = "" if trial.score is None else f", with a score of {number(trial.score)}"
        verb = "was pruned" if state == "pruned" else state
        logger.info(f"[{done}/{max(self._space.budget, done)}] {trial.name} {verb}{where}{score}.")

    def _save(self) -> None:
        with RunFolder(self._folder).explain_errors():
            self._record.write(self._folder)

    def _write_best(self, best: SearchTrial) -> Path:
        path, yaml = self._folder / "best.yaml", YAML(typ="safe", pure=True)
        yaml.default_flow_style = False
        with RunFolder(self._folder).explain_errors(), replacing(path) as file:
            file.write(f"# The settings of {best.name}, which scored {number(best.score)}.\n".encode())
            yaml.dump(best.settings, file)
        return path


def _scores(run: CheckedTrial) -> list[tuple[float, float | None]]:
    """The share of the limit and the score, at each record. The evaluator's score is used if the run has one."""
    c = run.plan.config
    key = "eval_score_mean" if c.eval_every_steps else "score_mean"
    lines = read_metrics(run.folder.metrics, _LINES_READ, run.folder.leader() if c.num_policies > 1 else None)
    return [(0.0, None), *((line["progress"] or 0.0, line.get(key)) for line in lines)]


def _extend_curve(trial: SearchTrial, runs: list[CheckedTrial]) -> bool:
    """Add the mean score of the runs at each stage that one of them has newly passed. Returns whether there was one."""
    before, histories = len(trial.curve), [_scores(run) for run in runs]
    for stage in range(before + 1, _STAGES + 1):
        reached = [x for scores in histories for x in [y for done, y in scores if done >= stage / _STAGES][:1]]
        if not reached:
            break
        known = [score for score in reached if score is not None]
        trial.curve.append(fmean(known) if known else None)
    return len(trial.curve) > before


def _steps(runs: list[CheckedTrial]) -> int:
    return sum(line["steps"] for run in runs for line in read_metrics(run.folder.metrics, about=1)[-1:])


def _training_settings(run: CheckedTrial) -> dict[str, Any]:
    """What a new run needs to learn as this one did, with a seed and a folder of its own."""
    left_out = (*LOCATION_SETTINGS, "seed", "variant")
    settings = {name: value for name, value in run.settings.items() if name not in left_out}
    unset = [name for name, value in settings.items() if value is None and name not in run.requested.settings]
    return json.loads(json.dumps(encode_settings({name: settings[name] for name in settings if name not in unset})))


def _describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={x if isinstance(x, str) else json.dumps(x)}" for name, x in values.items())
