"""Checks that a refactoring changes no behaviour.

    python benchmarks/fingerprint.py record before.json     # on the old code
    python benchmarks/fingerprint.py compare before.json    # on the new code

The fingerprint has the resolved settings over algorithm, env family, preset, flags and hardware, and a hash of the
checkpoint of a short seeded serial run of every algorithm and core. Rounding differs between CPUs, so record and
compare on one machine.
"""

import argparse
import contextlib
import hashlib
import io
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import asyncrl
from asyncrl.algorithms.registry import ALGORITHMS, requested_spec
from asyncrl.config.context import ENV_FAMILIES, EnvCosts, Hardware
from asyncrl.config.fields import coerce
from asyncrl.config.resolve import resolve
from asyncrl.config.settings import PRESETS, Config, chosen

ROOT = Path(__file__).resolve().parent.parent
PLUGIN = str(ROOT / "examples/own_algorithm.py")

MACHINES = {
    "2 cores": (Hardware(2, "cpu", bf16=False, int16=True), EnvCosts()),
    "32 cores, slow env": (Hardware(32, "cpu", bf16=True), EnvCosts(step_seconds=0.2)),
    "gpu": (Hardware(16, "cuda", bf16=True), EnvCosts(step_seconds=1e-3)),
}
FLAGS: list[dict[str, Any]] = [
    {},
    {"use_rnn": True},
    {"use_rnn": False},
    {"batch_size": 500, "train_for_steps": 20_000},
    {"num_envs": 256, "learning_rate": 1e-3, "train_for_seconds": 60},
    {"rollout": 10, "serial_mode": True, "stop_at_score": 1},
    {"noisy": True, "kl_loss_coeff": 0.5, "with_vtrace": True, "pixel_scale": 100},
    {"with_pbt": True, "appo_form": "clipped", "distributional": "iqn"},
]
SHORT = {"serial_mode": True, "seed": 0, "device": "cpu", "learner_threads": 1, "num_envs": 4, "rollout": 8}
SHORT |= {"env": "toy_memory", "train_for_steps": 640, "batch_size": 32}
CORES: list[dict[str, Any]] = [{"use_rnn": False}, *({"use_rnn": True, "rnn_type": x} for x in ("gru", "lstm"))]
VARIANTS: list[dict[str, Any]] = [
    {"appo_form": "clipped", "ppo_clip_value": 0.2, "exploration_loss": "symmetric_kl"},
    {"appo_form": "clipped", "with_vtrace": True, "max_policy_lag": 3},
    {"use_kl_loss": True, "target_update_every": 3},
    {"algo": "ppo", "kl_target": 0.01, "batch_size": 12},
    {"normalize_returns": False, "optimizer": "radam"},
    {"algo": "impala", "num_epochs": 2, "circular_buffer_size": 2},
    {"algo": "a3c", "num_workers": 2},
    {"with_pbt": True, "num_policies": 2, "pbt_period_env_steps": 128, "pbt_replace_reward_gap": 0},
    {"with_pbt": True, "num_policies": 2, "pbt_period_env_steps": 128, "pbt_replace_reward_gap": 0, "algo": "dqn"},
    *({"env": "toy_continuous", "algo": algo} for algo in ("appo", "ppo")),
    *({"env": "toy_image", "algo": algo} for algo in ("appo", "dqn", "rainbow", "pqn")),
    *({"env": "toy_time_limit", "algo": algo} for algo in ("appo", "ppo", "apex")),
    {"env": "toy_image", "precision": "int16"},
]


def resolved_settings() -> Iterator[tuple[str, Any]]:
    asyncrl.register_algorithm("custom", type("Custom", (asyncrl.Algorithm,), {}))
    grid = itertools.product([*ALGORITHMS, "custom"], ENV_FAMILIES, [None, *PRESETS], MACHINES, FLAGS)
    for algo, family, preset, machine, flags in grid:
        given = coerce(Config, {"env": "test", "seed": 0, "algo": algo, "preset": preset, **flags})
        try:
            result = chosen(resolve(given, {}, family, *MACHINES[machine]))
        except asyncrl.SettingsError:
            result = {"refused": True}
        yield f"settings of {algo} on {family}, preset {preset}, {machine}, {flags}", result


def trained_weights() -> Iterator[tuple[str, Any]]:
    runs = [{"algo": algo, **core} for algo in ALGORITHMS for core in CORES] + VARIANTS
    runs.append({"algo": "one_step", "plugin": PLUGIN})
    for flags in runs:
        settings = SHORT | flags
        if not requested_spec(flags).discrete_actions:
            settings |= {"env": "toy_continuous"}
        if requested_spec(flags).uses_replay:
            settings |= {"replay_ratio": 2, "replay_capacity": 2000, "batch_size": 64}
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            asyncrl.run(**settings, train_dir=folder, experiment="run")
            result = asyncrl.run(**settings | {"train_for_steps": 800}, train_dir=folder, experiment="run")
            hashes = {}
            for checkpoints in sorted(result.run_dir.rglob("checkpoints")):
                saved = torch.load(max(checkpoints.glob("step_*.pt")), weights_only=True)
                policy = saved["policy"]
                hashes |= {f"{part} of policy {policy}": _hash(saved[part]) for part in ("model", "learner")}
        name = {key: value for key, value in flags.items() if key != "plugin"}
        yield f"training {name}", hashes | {key: result.summary.get(key) for key in ("updates", "trained_steps")}


def _hash(value: Any) -> str:
    if isinstance(value, Mapping):
        data = repr({key: _hash(value[key]) for key in sorted(value)}).encode()
    else:
        data = value.numpy().tobytes() if isinstance(value, torch.Tensor) else repr(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", choices=("settings", "weights"))
    arguments = parser.parse_args()
    parts = {"settings": resolved_settings, "weights": trained_weights}
    wanted = [arguments.only] if arguments.only else list(parts)
    now = json.loads(json.dumps({part: dict(parts[part]()) for part in wanted}))
    if arguments.action == "record":
        arguments.file.write_text(json.dumps(now))
        return 0
    before, changed = json.loads(arguments.file.read_text()), 0
    for part in wanted:
        for case, old in before[part].items():  # new cases and new settings have nothing to compare with
            new = now[part].get(case, {})
            if differences := [f"{key} {x} -> {new.get(key)}" for key, x in old.items() if new.get(key) != x]:
                changed += 1
                print(f"{case}: {', '.join(differences)}")
    print(f"{changed} of {sum(len(before[part]) for part in wanted):,} cases changed.")
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main())
