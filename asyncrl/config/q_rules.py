"""How the Q learners' settings follow from one another, and which of them do not go together."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from asyncrl.config.context import EnvFamily, Settings
from asyncrl.config.q_settings import REPLAY_ALGORITHMS
from asyncrl.config.settings import Config


def choose_q_settings(s: Settings, fixed: Mapping[str, Any], kind: EnvFamily, ranks: int) -> None:
    """Bring what the user left open into line with what they chose."""

    def unless_fixed(**values: Any) -> None:
        s.update({name: value for name, value in values.items() if name not in fixed})

    if s["noisy"] or fixed.keys() & {"epsilon_start", "epsilon_final"}:
        unless_fixed(epsilon_ladder=False)
    if s["noisy"]:
        unless_fixed(epsilon_final=0.0)
        unless_fixed(epsilon_start=s["epsilon_final"])
    frame_skip = 4 if kind in ("doom", "atari") else 1
    steps = min(s["train_for_steps"] or math.inf, (s["train_for_frames"] or math.inf) / frame_skip)
    if steps < math.inf and not s["preset"]:  # a short run must get to exploit, and to train
        unless_fixed(epsilon_decay_steps=min(s["epsilon_decay_steps"], math.ceil(steps / 4)))
        if s["algo"] in REPLAY_ALGORITHMS:
            unless_fixed(replay_start=min(s["replay_start"], int(steps / 10 / ranks)))
    if s["algo"] in REPLAY_ALGORITHMS:
        if s["distributional"]:
            unless_fixed(actor_priorities=False)
        if not s["use_rnn"]:
            s["burn_in"] = 0
        _fit_sequences(s, fixed)


def _fit_sequences(s: Settings, fixed: Mapping[str, Any]) -> None:
    """A batch is whole sequences. With stored state, they start where rollouts do."""
    aligned, length, overlap = s["use_rnn"] and s["stored_state"], s["sequence_length"], s["sequence_overlap"]
    unit = s["rollout"] if aligned and "rollout" in fixed else 1
    if "sequence_overlap" not in fixed:  # a preset's sequences overlap by half, or not at all
        stride = _nearest_multiple(length - length // 2 * bool(overlap), unit)
        length = length if "sequence_length" in fixed else stride * (2 if overlap else 1)
        overlap = max(length - stride, 0)
    elif "sequence_length" not in fixed:
        length = overlap + _nearest_multiple(max(length - overlap, overlap), unit)
    s["sequence_length"], s["sequence_overlap"] = length, overlap
    if aligned and "rollout" not in fixed and (stride := length - overlap) > 0:
        divisors = (rows for rows in range(1, stride + 1) if stride % rows == 0)
        s["rollout"] = min(divisors, key=lambda rows: abs(math.log(rows / s["rollout"])))
    if "batch_size" not in fixed:
        s["batch_size"] = _nearest_multiple(s["batch_size"], length)


def _nearest_multiple(count: int, unit: int) -> int:
    return max(round(count / unit), 1) * unit


def q_problems(c: Config) -> Iterator[str]:
    if c.v_min >= c.v_max:
        yield f"--v_min={c.v_min:g} must be below --v_max={c.v_max:g}."
    if c.algo not in REPLAY_ALGORITHMS:
        return
    length, stride = c.sequence_length, c.sequence_length - c.sequence_overlap
    if c.actor_priorities and c.distributional:
        yield (
            "The actors know only expected values, and a distribution's priority is its loss. "
            "Leave out --actor_priorities or --distributional."
        )
    if stride < 1:
        yield f"--sequence_overlap={c.sequence_overlap} must be less than --sequence_length={length}."
    if c.batch_size % length:
        yield (
            f"--batch_size={c.batch_size} counts rows, so it must be a multiple of --sequence_length={length}. "
            f"For {c.batch_size} sequences, give {c.batch_size * length}."
        )
    if c.use_rnn and c.stored_state and stride > 0 and stride % c.rollout:
        yield (
            f"State is stored once for each --rollout={c.rollout} rows, so sequences must start a multiple of that "
            f"apart, and --sequence_length less --sequence_overlap is {stride}. Give --rollout={stride}."
        )
