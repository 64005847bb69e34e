"""How many workers, envs and threads a run gets, and how long its rollouts and batches are."""

import dataclasses
import math

from asyncrl.config.budget import estimate_budget, fit_batches_to_budget, fit_replay_ratio_to_budget
from asyncrl.config.context import IMAGE_FAMILIES, EnvCosts, Hardware, Settings
from asyncrl.config.defaults import ResolvedSettings
from asyncrl.config.fields import AUTO, defaults
from asyncrl.config.settings import Config

_FEW_CORES = 4
_MIN_ENVS_PER_WORKER, _MIN_ENVS_WITH_POOL = 8, 4
_MAX_BATCH_GROWTH = 8
_MAX_TRAJECTORY_SEC = 5.0
_SHORT_ROLLOUT = 8
_EXPENSIVE_STEP_SEC = 3e-3
_TIMESTEPS_PER_THREAD = 8
_LIGHT_REPLAY_RATIO = 4
_MAX_BATCHES_PER_ROLLOUT, _MIN_ROLLOUTS, _MAX_TENSOR_THREADS = 16, 200, 8
_CHEAP_STEP_SEC, _MAX_CHEAP_WORKERS = 1e-3, 8


def choose_sizes(s: ResolvedSettings, hardware: Hardware, costs: EnvCosts) -> None:
    """Every rule that changes `num_envs`, `rollout` or `batch_size` runs from here, in this order."""
    images = s.family in IMAGE_FAMILIES
    if s["serial_mode"] or not s["async_rl"] or s["preset"]:  # a reproducible run must not depend on a timing
        costs = dataclasses.replace(costs, step_seconds=0.0, nbytes=0)

    replays_q_values = s.spec.uses_replay and s.spec.is_q_learner
    if costs.on_device and not s["preset"] and not replays_q_values and s["train_for_steps"]:
        steps = max(s["train_for_steps"], _MIN_ROLLOUTS * agents_per_policy(s, costs, s["num_envs"]) * s["rollout"])
        s.set_unless_fixed(f"at least {_MIN_ROLLOUTS} rollouts", train_for_steps=steps)
    budget, max_agents = estimate_budget(s, hardware, costs), math.inf
    if s.spec.objective == "actor_critic" and not s["preset"]:
        max_agents = fit_batches_to_budget(s, budget) * s["num_policies"]

    if s.spec.uses_replay:
        _fit_sequences(s)
        if s.spec.objective == "soft_actor_critic" and not s["preset"]:
            max_agents = fit_replay_ratio_to_budget(s, budget) * s["num_policies"]
    elif costs.step_seconds * s["rollout"] > _MAX_TRAJECTORY_SEC and "batch_size" not in s.fixed:
        s.set_unless_fixed("the env is slow", rollout=min(s["rollout"], _SHORT_ROLLOUT))

    envs = max(math.ceil(s["num_envs"] * s["num_policies"] / max(costs.agents, 1)), _min_envs(s, costs))
    s.set_unless_fixed("each policy gets as many agents as it would alone", num_envs=envs)
    cheap = not images and costs.step_seconds < _CHEAP_STEP_SEC
    _choose_workers(s, hardware, costs, cheap, max_envs=max(max_agents / max(costs.agents, 1), envs))
    threads = max(_learner_threads(s, hardware) // s["num_policies"], 1) if images else 1
    if costs.on_device and hardware.device == "cpu":  # there are no workers, and the batches are large
        threads = min(hardware.cores, _MAX_TENSOR_THREADS)
    s.set_if_auto("follows the cores and the network", learner_threads=threads)

    agents = agents_per_policy(s, costs, s["num_envs_per_worker" if s.spec.hogwild else "num_envs"])
    if s.spec.batch_is_one_rollout:
        s.force("one rollout of the learner's envs", batch_size=agents * s["rollout"])
    elif not s["preset"] and not s.spec.uses_replay:
        # More envs fill more batches at a time, which would raise the policy lag. Larger batches offset that.
        # A large batch of images takes much memory, so with images the growth is capped by the worker count.
        counted = min(agents, _MIN_ENVS_PER_WORKER * s["num_workers"]) if images else agents
        growth = min(max(counted // defaults(Config)["num_envs"], 1), _MAX_BATCH_GROWTH)
        s.set_unless_fixed("grows with num_envs", batch_size=s["batch_size"] * growth)
        if costs.step_seconds * s["batch_size"] / s["num_workers"] > _MAX_TRAJECTORY_SEC:
            s.set_unless_fixed("the env is slow", batch_size=min(s["batch_size"], agents * s["rollout"]))
    if costs.on_device and not s["preset"] and not s.spec.uses_replay:
        _fit_tensor_env(s, agents * s["rollout"])
    if s.spec.batch_is_multiple_of_rollout:
        _fit_batch_to_rollout(s)


def agents_per_policy(s: Settings, costs: EnvCosts, envs: int) -> int:
    """About how many agents one policy controls in that many envs."""
    return max(envs * max(costs.agents, 1) // s["num_policies"], 1)


def cores_beside_gpu(inference_workers: int) -> int:
    """What one policy needs to keep a GPU busy. The learner has one core to launch and one to copy its batches."""
    return 2 + inference_workers


def _choose_workers(s: ResolvedSettings, hardware: Hardware, costs: EnvCosts, cheap: bool, max_envs: float) -> None:
    max_workers, rule = _max_workers(s, hardware, costs.step_seconds), "follows the cores and the envs"
    if "num_workers" not in s.fixed and s["num_workers"] is not AUTO:
        max_workers, s["num_workers"] = s["num_workers"], AUTO
        rule = f"that of {s.sources['num_workers']}, if there are envs for it"
    width = costs.width
    total_is_set = "num_envs" in s.fixed or s["preset"] is not None
    if s["num_envs_per_worker"] is not AUTO:
        per_worker = _round_up(s["num_envs_per_worker"], width)
        s.set_if_auto(rule, num_workers=max(s["num_envs"] // per_worker, 1) if total_is_set else max_workers)
        s.force("num_workers times num_envs_per_worker", num_envs=s["num_workers"] * per_worker)
    elif total_is_set:
        s.force("a whole number of vector envs", num_envs=_round_up(s["num_envs"], width))
        s.set_if_auto(rule, num_workers=min(max_workers, s["num_envs"] // width))
    else:
        envs_in_memory = hardware.free_bytes // 2 // max(costs.nbytes, 1)
        max_envs = max(int(min(max_envs, envs_in_memory)) // width, 1) * width
        # More copies of a cheap env would spend the default budget in fewer updates, and save little time.
        max_workers = min(max_workers, _MAX_CHEAP_WORKERS) if cheap else max_workers
        s.set_if_auto(rule, num_workers=min(max_workers, max_envs // width))
        min_per_worker = 1 if cheap else math.ceil(_MIN_ENVS_PER_WORKER / max(costs.agents, 1))
        per_worker = min(max(s["num_envs"] // s["num_workers"], min_per_worker), max_envs // s["num_workers"])
        while per_worker > 1 and per_worker * s["rollout"] * costs.step_seconds > _MAX_TRAJECTORY_SEC:
            per_worker //= 2
        fewest = math.ceil(_min_envs(s, costs) / s["num_workers"] / width)
        envs = s["num_workers"] * max(per_worker // width, fewest) * width
        s.force("follows num_workers, the budget, and the env's time and memory", num_envs=envs)
    per_worker = _round_up(math.ceil(s["num_envs"] / s["num_workers"]), width)
    s.force("num_envs over num_workers", num_envs_per_worker=per_worker)


def _min_envs(s: Settings, costs: EnvCosts) -> int:
    """Every policy needs an env, and a pool needs enough to play in only a share of them."""
    return _MIN_ENVS_WITH_POOL if s["self_play"] == "pool" else s["num_policies"] * costs.width


def _max_workers(s: ResolvedSettings, hardware: Hardware, step_seconds: float) -> int:
    if s["serial_mode"]:
        return 1
    if hardware.device != "cpu":
        spare = hardware.cores - s["num_policies"] * cores_beside_gpu(s["policy_workers_per_policy"])
        return max(spare, hardware.cores // 2, 1)
    if s.spec.uses_replay and step_seconds < _EXPENSIVE_STEP_SEC:  # the learner is most of the work
        return max(round(hardware.cores / (1 + max(s["replay_ratio"], 1))), 1)
    # An asynchronous learner is about half of the work. With few cores, it runs while the workers wait.
    learner_needs_cores = s["async_rl"] and not s.spec.hogwild and hardware.cores > _FEW_CORES
    return (hardware.cores + 1) // 2 if learner_needs_cores else hardware.cores


def _learner_threads(s: ResolvedSettings, hardware: Hardware) -> int:
    if hardware.device != "cpu" or s.spec.hogwild:
        return 1
    # A thread that shares a core with a busy worker delays all the others.
    small = s["encoder_conv_architecture"] in ("convnet_small", "convnet_pooled") and not s["encoder"]
    if s.spec.uses_replay:
        workers_wait = not small or s["replay_ratio"] > _LIGHT_REPLAY_RATIO
    else:
        workers_wait = s["num_epochs"] > (2 if small else 1)
    has_every_core = s["serial_mode"] or not s["async_rl"] or workers_wait
    threads = hardware.cores if has_every_core else hardware.cores - s["num_workers"]
    if s.spec.uses_replay:
        threads = min(threads, s["batch_size"] // _TIMESTEPS_PER_THREAD)
    return max(threads, 1)


def _fit_tensor_env(s: ResolvedSettings, steps_per_rollout: int) -> None:
    """All the envs act with the same weights, so the policy lag is the number of updates in one rollout."""
    batch_size = max(s["batch_size"], steps_per_rollout // _MAX_BATCHES_PER_ROLLOUT)
    s.set_unless_fixed(f"at most {_MAX_BATCHES_PER_ROLLOUT} batches in a rollout", batch_size=batch_size)


def _fit_batch_to_rollout(s: ResolvedSettings) -> None:
    rule, rollout, batch_size = "a batch is whole rollouts", s["rollout"], s["batch_size"]
    if "batch_size" in s.fixed:
        divisors = (length for length in range(rollout, rollout // 4, -1) if batch_size % length == 0)
        s.set_unless_fixed(rule, rollout=next(divisors, min(rollout, batch_size)))
    else:
        s.set_unless_fixed(rule, batch_size=_nearest_multiple(batch_size, rollout))


def _fit_sequences(s: ResolvedSettings) -> None:
    """A batch from the replay is whole sequences. With stored state, they start where rollouts do."""
    aligned, length, overlap = s["use_rnn"] and s["stored_state"], s["sequence_length"], s["sequence_overlap"]
    unit = s["rollout"] if aligned and "rollout" in s.fixed else 1
    if "sequence_overlap" not in s.fixed:  # the tables' sequences overlap by half, or not at all
        stride = _nearest_multiple(length - length // 2 if overlap else length, unit)
        if "sequence_length" not in s.fixed:
            length = 2 * stride if overlap else stride
        overlap = max(length - stride, 0)
    elif "sequence_length" not in s.fixed:
        length = overlap + _nearest_multiple(max(length - overlap, overlap), unit)
    s.set_unless_fixed(
        "sequences fit their given sizes and the rollout", sequence_length=length, sequence_overlap=overlap
    )
    if aligned and (stride := length - overlap) > 0:
        divisors = (count for count in range(1, stride + 1) if stride % count == 0)
        nearest = min(divisors, key=lambda count: abs(math.log(count / s["rollout"])))
        s.set_unless_fixed("sequences start where rollouts do", rollout=nearest)
    s.set_unless_fixed("a batch is whole sequences", batch_size=_nearest_multiple(s["batch_size"], length))


def _nearest_multiple(count: int, unit: int) -> int:
    return max(round(count / unit), 1) * unit


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
