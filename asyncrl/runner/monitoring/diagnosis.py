"""Finds in a run's metrics the usual reasons for not learning, and names the flag to change."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from asyncrl.core.errors import listed
from asyncrl.runner.plan import Plan

Values = Mapping[str, Any]

_MIN_STEPS = 10_000
"""A shorter run is taken for a smoke test."""
_MIN_UPDATES, _FEW_UPDATES = 30, 100
"""An easy task is learned in between the two."""
_CLEAR_GAIN = 0.25
_PROGRESS_TO_JUDGE = 0.25
_MIN_STEPS_WITHOUT_REWARD, _MAX_STEPS_WITHOUT_REWARD = 50_000, 1_000_000
_LONG_EPISODE_STEPS = 5_000
_MIN_EPISODES, _SCORE_WINDOW = 20, 100
_COLLAPSED = 0.03
"""What remains of the first entropy of discrete actions, or of the first standard deviation of continuous ones."""
_MIN_FIRST_ENTROPY = 0.05
_TIME_LIMIT = """--env_wrappers '[{"TimeLimit": {"max_episode_steps": 1000}}]'"""


class Diagnosis:
    """Gives each cause at most once in a run, for the first policy that shows it."""

    def __init__(self, plan: Plan) -> None:
        self.found: set[str] = set()
        self._several_envs = plan.config.num_envs > 1
        self._policies = [_PolicyDiagnosis(plan, policy) for policy in range(len(plan.policies))]

    def warnings(self, values: Values) -> Iterator[str]:
        """What is new, given a learner's report."""
        subject = f"Policy {values['policy']}: " if len(self._policies) > 1 else ""
        for cause, text in self._policies[values["policy"]].check(values).items():
            if text and cause not in self.found:
                self.found.add(cause)
                yield f"Warning: {subject}{text}"

    def no_score_advice(self, values: Values) -> str:
        """For a run that is over and has no score: a further sentence, if its envs shared too few steps."""
        steps = self._policies[0].steps_per_agent(values.get("policies", [values])[0])
        if values["progress"] != 1 or steps >= _LONG_EPISODE_STEPS:
            return ""
        fix = "Lower --num_envs, or train for longer." if self._several_envs else "Train for longer."
        return f" Each env took {steps:,.0f} steps. {fix}"


class _PolicyDiagnosis:
    def __init__(self, plan: Plan, policy: int) -> None:
        algorithm, start = plan.policies[policy].algorithm, plan.policies[policy].progress
        self._plan, self._config, self._spaces = plan, algorithm.config, algorithm.spaces
        self._start_steps, self._ranks = start.steps, plan.rank.count if plan.rank else 1
        self._agents = self._config.num_envs * self._ranks
        self._reward_seen = bool(start.score)
        self._early_reward: tuple[float, float] | None = None
        """The steps for each agent and the running return, halfway to a long episode."""
        self._judged_episode_length = False
        self._first_entropy: float | None = None
        self._first: Values | None = None
        """The first report with a score of enough episodes."""
        self._baseline_score = math.inf
        self._episodes_at_collapse: int | None = None

    def check(self, v: Values) -> dict[str, str | None]:
        if self._first is None and v["score_mean"] is not None and v["episodes"] >= _MIN_EPISODES:
            self._first = v
        return {
            "few_updates": self._few_updates(v),
            "collapsed_entropy": self._collapsed_entropy(v),
            "no_episode_ends": self._no_episode_ends(v),
            "no_reward": self._no_reward(v),
        }

    def steps_per_agent(self, v: Values) -> float:
        """Since the start or resume, when the episodes began."""
        return (v["steps"] - self._start_steps) / self._agents

    def _few_updates(self, v: Values) -> str | None:
        c, progress = self._config, v["progress"]
        # A limit on steps gives the budget at once. With one on time, the speed must be measured first.
        if not progress or (c.train_for_seconds and progress < _PROGRESS_TO_JUDGE):
            return None
        budget = round(v["steps"] / progress)
        planned = self._updates_after(budget)
        # The updates before a resume may have been made with other settings.
        updates = round(max(planned, v["updates"] + planned - self._updates_after(v["steps"])))
        if budget < _MIN_STEPS or updates >= _FEW_UPDATES:
            return None
        if updates >= _MIN_UPDATES and (progress < 0.5 or self._has_grown(v, "score_mean")):
            return None
        if c.spec.uses_replay:
            late = c.replay_start * self._ranks > budget / 2
            fix = f"Lower {self._flags('replay_start')}" if late else f"Raise {self._flags('replay_ratio')}"
        elif c.spec.batch_is_one_rollout:
            fix = f"Lower {self._flags('rollout') if c.spec.hogwild else self._flags('num_envs', 'rollout')}"
        else:
            fix = f"Lower {self._flags('batch_size')}"
        count = f"only about {updates} updates" if updates > 1 else "at most one update"
        return f"This run makes {count} in {budget:,} steps, too few to learn most tasks. {fix}, or train for longer."

    def _updates_after(self, steps: int) -> float:
        c, steps_of_rank = self._config, steps / self._ranks
        if c.spec.uses_replay:
            return max(steps_of_rank - c.replay_start, 0) * c.replay_ratio / c.batch_size
        batch_size = min(c.batch_size, c.num_envs * c.rollout) if c.spec.data_source == "epochs" else c.batch_size
        return steps_of_rank * c.num_epochs / batch_size

    def _collapsed_entropy(self, v: Values) -> str | None:
        """A policy that has solved its task has little entropy too, so the score must be no better than at first."""
        c, entropy, score = self._config, v.get("entropy"), v["score_mean"]
        starts_untrained = not (self._start_steps or c.init_from)
        # Against other agents that learn, a good policy's score may stay the same.
        if c.spec.objective != "actor_critic" or not starts_untrained or len(self._plan.env_spec.agents) > 1:
            return None
        if entropy is None:
            return None
        if self._first_entropy is None:
            self._first_entropy = entropy
        collapsed = self._is_collapsed(self._first_entropy, entropy)
        if self._first is None or score is None:
            return None
        self._baseline_score = min(self._baseline_score, self._first["score_mean"])
        if not collapsed:
            self._baseline_score, self._episodes_at_collapse = min(self._baseline_score, score), None
            return None
        if self._episodes_at_collapse is None:
            self._episodes_at_collapse = v["episodes"]
        # Wait until the score is of episodes that began after the collapse.
        waiting = v["episodes"] < self._episodes_at_collapse + self._agents + _SCORE_WINDOW
        if waiting or v["steps"] < _MIN_STEPS or score > self._baseline_score:
            return None
        if score > 0 and self._has_grown(v, "length_mean"):  # it earns for longer, and a time limit hides the gain
            return None
        rate = self._flags("learning_rate") or "the rates in --lr_schedule"
        bonus = self._flags("exploration_loss_coeff")
        return (
            f"The entropy has collapsed from {self._first_entropy:.3g} to {entropy:.3g}, and the score, {score:.4g}, "
            f"is no better than at the start. Lower {rate}" + (f", or raise {bonus}." if bonus else ".")
        )

    def _has_grown(self, v: Values, metric: str) -> bool:
        if self._first is None or v[metric] is None:
            return False
        return v[metric] > self._first[metric] + _CLEAR_GAIN * abs(self._first[metric])

    def _is_collapsed(self, first: float, entropy: float) -> bool:
        if size := self._spaces.continuous_size:  # a Gaussian's entropy is log(std) plus a constant, of any sign
            most_of_discrete = sum(map(math.log, self._spaces.action_choices))
            return entropy < first - most_of_discrete + size * math.log(_COLLAPSED)
        return first > _MIN_FIRST_ENTROPY and entropy < _COLLAPSED * first

    def _no_episode_ends(self, v: Values) -> str | None:
        """A continuing task is fine if its rewards rise. That is judged once, since later they level off."""
        steps, running = self.steps_per_agent(v), v["running_return_mean"]
        if v["episodes"] or running is None or self._start_steps or self._judged_episode_length:
            return None
        if self._early_reward is None:
            if steps >= _LONG_EPISODE_STEPS / 2:
                self._early_reward = steps, running
            return None
        early_steps, early_return = self._early_reward
        if steps < 2 * early_steps or v["steps"] < _MIN_STEPS:
            return None
        self._judged_episode_length = True
        before, after = early_return / early_steps, (running - early_return) / (steps - early_steps)
        if after > before and not math.isclose(after, before, rel_tol=0.01):
            return None
        env = self._plan.env_spec
        takes_wrapper = not (env.tensor_env or env.agents or env.vector_width or env.native)
        return f"No episode has ended in {steps:,.0f} steps of each env, and the reward per step is not rising. " + (
            f"Add a time limit, as in {_TIME_LIMIT}." if takes_wrapper else "Make the env truncate its episodes."
        )

    def _no_reward(self, v: Values) -> str | None:
        """Sparse rewards get a good part of the budget, and an episode or a long time in each env."""
        c, steps = self._config, v["steps"] - self._start_steps
        self._reward_seen = self._reward_seen or v["reward_seen"] or bool(v["return_mean"])  # returns cover all ranks
        progress = v["progress"] or 0
        patience = _MIN_STEPS_WITHOUT_REWARD if progress >= _PROGRESS_TO_JUDGE else _MAX_STEPS_WITHOUT_REWARD
        waited = steps >= patience or progress >= 1
        played = v["episodes"] >= self._agents or self.steps_per_agent(v) >= _LONG_EPISODE_STEPS
        if self._reward_seen or steps < _MIN_STEPS or not (waited and played):
            return None
        if not c.reward_scale:
            return "Every reward is 0, since --reward_scale is 0. Raise it."
        if c.spec.hogwild:  # its workers cannot share an intrinsic reward's networks
            fix = f"raise {self._flags('exploration_loss_coeff')}"
        elif c.intrinsic_reward:
            fix = f"raise {self._flags('intrinsic_reward_coeff')}"
        else:
            fix = "add --intrinsic_reward rnd"
        return (
            f"Every reward in {steps:,} steps has been 0, so there is nothing to learn from. Check the env's reward. "
            f"If it is sparse, {fix} to explore more."
        )

    def _flags(self, *names: str) -> str:
        """Those of the settings that the run reads, with their values."""
        values = {name: getattr(self._plan.config, name) for name in names if name not in self._plan.review.unused}
        used = [f"--{name} (now {value:,.9g})" for name, value in values.items()]
        return listed(used, "or") if used else ""
