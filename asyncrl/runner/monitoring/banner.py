"""The banner: the summary of a run that is printed at start-up."""

import math
from collections.abc import Iterator

from asyncrl.config.settings import LIMITS, Config
from asyncrl.runner.plan import Plan


def banner(plan: Plan) -> Iterator[str]:
    c = plan.config
    yield from plan.notes
    workers = "one process" if c.serial_mode else _count(c.num_workers, "worker")
    yield (
        f"{c.spec.label(c)} on {c.env}: {plan.first.parameters:,} parameters, {_count(c.num_envs, 'env')} in "
        f"{workers}, {c.inference} inference, {c.device} in {c.precision}, seed {c.seed}."
    )
    yield f"Batch size {c.batch_size:,}, rollout {c.rollout:,}, optimiser {c.optimizer}, {_learning_rate(c)}."
    if plan.rank:
        yield f"That is on each of {plan.rank.count} ranks. Totals and limits count all ranks together."
    if c.policy_mapping:
        for policy in range(c.num_policies):
            agents = (
                str(agent)
                for agent, agent_policy in zip(plan.env_spec.agents, plan.agent_policies[0], strict=True)
                if agent_policy == policy
            )
            yield f"Policy {policy} plays {', '.join(agents)}."
    elif c.num_policies > 1:
        pbt = ", with population-based training" if c.with_pbt else ""
        yield f"{c.num_policies} policies share those envs{pbt}."
    elif len(plan.env_spec.agents) > 1:
        pool = ", and play against its past versions" if plan.has_opponents else ""
        yield f"{len(plan.env_spec.agents)} agents share one policy{pool}."
    if c.eval_every_steps and c.eval_opponent:
        yield f"Evaluates against {c.eval_opponent} every {c.eval_every_steps:,} steps."
    if protocol := plan.env_spec.protocol:
        yield "Protocol: " + ", ".join(f"{name} {value}" for name, value in protocol.describe().items()) + "."
    limits = [
        f"{name}={value:,.12g}" + (" (the default)" if name in plan.auto else "")
        for name in LIMITS
        if (value := getattr(c, name)) is not None
    ]
    yield (
        f"{'Each policy stops' if c.num_policies > 1 else 'Stops'} at {' or '.join(limits)}."
        if limits
        else "No limit is set. Ctrl-C saves and stops."
    )
    if plan.env_spec.tensor_env:
        yield f"The env, the policy and the learner all run on {c.device}."
        return
    yield (
        f"An env's step takes {1000 * plan.costs.step_seconds:.3g} ms. "
        f"Expect the first update about {seconds_to_first_update(plan):,} s after the workers have started."
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _learning_rate(c: Config) -> str:
    if isinstance(c.lr_schedule, str):
        return f"learning rate {c.learning_rate:g} ({c.lr_schedule})"
    return f"learning rate {c.lr_schedule[0][1]:g} to {c.lr_schedule[-1][1]:g} (lr_schedule)"


def seconds_to_first_update(plan: Plan) -> int:
    """An estimate from the env step time alone, which is what can make the wait long."""
    c, algorithm = plan.config, plan.first.algorithm
    sequential_envs = c.num_envs if c.serial_mode else c.num_envs_per_worker
    rollouts = math.ceil(algorithm.steps_before_training() / (algorithm.config.num_envs * c.rollout))
    return max(math.ceil(rollouts * c.rollout * sequential_envs * plan.costs.step_seconds), 1)
