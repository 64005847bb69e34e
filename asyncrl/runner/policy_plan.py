"""The per-policy part of a plan."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.algorithms.common.q_learning import QNetworkSettings
from asyncrl.algorithms.sac import NETWORK_SETTINGS
from asyncrl.config.fields import settings_of
from asyncrl.config.resolve import for_policy
from asyncrl.config.settings import Config, ModelSettings
from asyncrl.core.errors import SettingsError, refuse
from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import FieldSpec, step_fields
from asyncrl.envs.spec import EnvSpec
from asyncrl.extensions.trial import try_extensions, wanted_info
from asyncrl.learners.base import AlgorithmImplementation, make_algorithm
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.lookup import open_checkpoint
from asyncrl.runs.progress import Progress
from asyncrl.runs.record import recorded_settings
from asyncrl.runs.task_changes import task_change
from asyncrl.runs.warm_start import describe_fit
from asyncrl.system.torch_defaults import float32_default
from asyncrl.workers.learner.hogwild import hogwild_layout
from asyncrl.workers.weight_sync import weights_layout

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolicyPlan:
    algorithm: AlgorithmImplementation[Any]
    fields: dict[str, FieldSpec]
    weights_layout: dict[str, FieldSpec]
    """The layout of the weights in shared memory."""
    state_size: int
    parameters: int
    progress: Progress
    """The policy's counters at the start."""
    resume_from: Path | None


@float32_default()
def plan_policy(
    config: Config,
    policy: int,
    agents: int,
    spaces: Spaces,
    env_spec: EnvSpec,
    resumed: RunFolder | None,
    info_shapes: Mapping[str, tuple[int, ...]],
) -> PolicyPlan:
    policy_config = for_policy(config, policy, agents)
    label = f"Policy {policy}: " if config.num_policies > 1 else ""
    for name in ("init_from", "teacher") if config.policy_mapping else ():  # each role takes the same role's policy
        if (run := getattr(config, name)) and (folder := RunFolder(Path(run)).of_policy(policy).path).is_dir():
            changes: dict[str, Any] = {name: str(folder)}
            policy_config = dataclasses.replace(policy_config, **changes)
    # Doom's and Atari's values are small, and MPS has no float64.
    float64 = env_spec.source not in ("doom", "atari") and config.device != "mps"
    spaces = spaces.encoded(float64, config.center_one_sided_actions, wanted_info(config, info_shapes))
    algorithm = make_algorithm(policy_config, spaces)
    model, progress = algorithm.empty_model(), Progress(config, env_spec.frame_skip)
    fields = step_fields(spaces, config.info_keys) | algorithm.fields(model)
    latest = resumed.of_policy(policy).checkpoints().read_latest() if resumed else None
    if latest and not latest[1]["learner"]:
        raise SettingsError(
            "A Sampler saved this run, or push did, so it has no optimiser to resume. "
            "Start another --experiment with --init_from."
        )
    if latest:
        _check_fits(config, spaces, latest[1])
        progress.load_state_dict(latest[1]["progress"])
        logger.info(f"{label}Resuming from {latest[0].name}, at {progress.steps:,} steps.")
        if setting := task_change(recorded_settings(latest[1]["config"]), vars(config)):
            progress.forget_scores()
            logger.info(f"{label}A different {setting} changes the task, so the scores start afresh.")
    else:
        if source := policy_config.init_from:
            logger.info(label + describe_fit(model, open_checkpoint(source)[1], source))
        if resumed:
            logger.info(f"{label}This run has no checkpoint yet, so it starts from step 0.")
    try_extensions(algorithm, latest[1]["learner"] if latest else None)
    if config.update_mode == "graph" and not policy and (module := model.uncapturable_module()):
        logger.info(f"Updates run eagerly, since {module} does not set `capturable = True`. A graph would be faster.")
    shared = hogwild_layout(algorithm) if algorithm.hogwild else weights_layout(model)
    sizes = model.state_size, sum(p.numel() for p in model.parameters())
    return PolicyPlan(algorithm, fields, shared, *sizes, progress, latest[0] if latest else None)


def check_same_policies(given: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    refuse(_changes({**saved, **given}, saved, "policy_mapping", "num_policies"))


def _check_fits(config: Config, spaces: Spaces, checkpoint: Checkpoint) -> None:
    names = (
        "algo",
        "preset",
        "optimizer",
        *settings_of(ModelSettings),
        *settings_of(QNetworkSettings),
        *NETWORK_SETTINGS,
    )
    problems = _changes(vars(config), recorded_settings(checkpoint["config"]), *names)
    if mismatch := spaces.mismatch(Spaces.from_description(checkpoint["spaces"])):
        problems.append(f"{config.env} does not fit the checkpoint: {mismatch}. Start another --experiment.")
    refuse(problems)


def _changes(now: Mapping[str, Any], trained: Mapping[str, Any], *names: str) -> list[str]:
    fix = "Leave it out, or start another --experiment."
    return [
        f"--{name}={now[name]} does not fit the checkpoint, which has {trained[name]}. {fix}"
        for name in names
        if now[name] != trained[name]
    ]
