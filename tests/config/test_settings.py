import dataclasses
import json
from pathlib import Path

import pytest
from helpers import Q_REPLAY_ALGORITHMS, make_config, plan_run
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.cli.flags import split_arguments
from asyncrl.config.context import ENV_FAMILIES, EnvCosts, Hardware
from asyncrl.config.defaults import default_settings
from asyncrl.config.fields import coerce, defaults
from asyncrl.config.files import read_settings_file
from asyncrl.config.settings import PRESETS, Config, chosen
from asyncrl.core.errors import SettingsError
from asyncrl.runner.placement import assign_cores, split_evenly
from asyncrl.system import machine


def parse(line):
    words, flags = split_arguments(line.split(), [Config])
    assert not words
    return coerce(Config, flags)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--train_for_steps 2000000", {"train_for_steps": 2_000_000}),
        ("--train-for-steps=2e6", {"train_for_steps": 2_000_000}),
        ("--train_for_steps 4.1M", {"train_for_steps": 4_100_000}),
        ("--train_for_env_steps 4b", {"train_for_frames": 4_000_000_000}),
        (
            "--use_rnn --serial_mode=false --with_vtrace False",
            {"use_rnn": True, "serial_mode": False, "with_vtrace": False},
        ),
        ("--algo=APPO --device gpu", {"algo": "appo", "device": "cuda"}),
        ("--stop_at_score -1e3", {"stop_at_score": -1000}),
        ("--encoder_mlp_layers 64 32 --gamma 1", {"encoder_mlp_layers": (64, 32), "gamma": 1}),
        ("--encoder_mlp_layers=[64,32]", {"encoder_mlp_layers": (64, 32)}),
        ("--lr_schedule [[0,1e-3],[1e6,0]]", {"lr_schedule": ((0, 1e-3), (1_000_000, 0))}),
        ('--env_kwargs {"a":[1]}', {"env_kwargs": {"a": [1]}}),
        ("--experiment auto --train_for_steps none", {"experiment": "auto", "train_for_steps": None}),
        ("--num_envs 1 --num-envs 2 --num_envs 3", {"num_envs": 3}),
    ],
)
def test_flags(line, expected):
    assert parse(line) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--lerning_rate 1", "Did you mean --learning_rate?"),
        ("--algo apo", "Did you mean appo?"),
        ("--gamma 1.5", "--gamma=1.5: must be at most 1"),
        ("--gamma nan", "must be a number"),
        ("--batch_size 1e999999999", "must be a number"),
        ("--rollout 1.5", "whole number"),
        ("--use_rnn=maybe", "true or false"),
        ("--rollout", "needs a value"),
        ("--env_kwargs {a:1}", "must be JSON"),
        ("--lr_schedule [[5,1],[2,1]]", "rising order"),
        ("--device tpu", "choose from"),
        ("--rollout 0 --num_envs x", "(?s)2 problems.*rollout.*num_envs"),
    ],
)
def test_bad_flags(line, message):
    with pytest.raises(SettingsError, match=message):
        parse(line)


CLEAN = {
    "learning_rate": 1e-4,
    "train_for_steps": 10_000,
    "use_rnn": True,
    "experiment": "007",
    "env_kwargs": {"g": 1e-4},
}
YAML = (
    "learning-rate: 1e-4\ntrain_for_steps: 10_000\nuse_rnn: yes  # why not\nexperiment: 007\nenv_kwargs:\n  g: 1e-4\n"
)


@pytest.mark.parametrize("text", [YAML, YAML.replace("\n", "\r\n"), json.dumps(CLEAN, indent="\t")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(text, encoding):
    Path("settings").write_bytes(text.encode(encoding))
    assert read_settings_file(Path("settings")) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_envs: 1\nnum-envs: 2", "set twice"),
        ('{"gamma": 1, "gamma": 0}', "set twice"),
        ("env_kwargs:\n  size: 1\n  size: 2", "env_kwargs: size is set twice"),
        ('{"env_kwargs": {"size": 1, "size": 2}}', "size is set twice"),
        ("env_kwargs: &loop [*loop]", "env_kwargs holds more than"),
        ("env_kwargs: {size: !!int big}", "In settings: invalid literal"),
        ("? [a, b]\n: 1", "line 1 does not start with a setting's name"),
        ("rollout: [1, 2]", "--rollout=.*must be a number"),
        ("batch_size: 1e15", "--batch_size=1e15: must be at most"),
        pytest.param("gamma: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 2**21, "over 1 MiB", id="large"),
        ("- gamma", "names and values"),
        ("gamma: [", "not valid YAML"),
        ("gama: 1", "In settings: .*Did you mean --gamma"),
        ("env_kwargs: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_bad_files(text, message):
    Path("settings").write_text(text)
    with pytest.raises(SettingsError, match=message):
        read_settings_file(Path("settings"))


def test_a_config_holds_only_what_was_chosen():
    assert chosen(dataclasses.replace(asyncrl.Config(gamma=0.99), seed=1)) == {"gamma": 0.99, "seed": 1}


@pytest.mark.parametrize("family", ENV_FAMILIES)
@pytest.mark.parametrize("preset", [None, *PRESETS])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_preset_is_made_of_valid_settings_and_resolves_whole(family, preset, algo):
    if (preset == "data_efficient" and algo not in Q_REPLAY_ALGORITHMS) or (preset, algo) == ("benchmark", "sac"):
        with pytest.raises(SettingsError, match=rf"has no --preset={preset}.* rainbow"):
            make_config(family, preset=preset, algo=algo)
        return
    assert coerce(Config, default_settings(preset, algo, family)) == default_settings(preset, algo, family)
    config = make_config(family, preset=preset, algo=algo)
    assert chosen(config).keys() == defaults(Config).keys()
    assert config.train_for_steps


@pytest.mark.parametrize("family", ENV_FAMILIES)
def test_the_bare_command_has_a_target_network_that_really_lags(family):
    config = make_config(family)
    assert (config.appo_form, config.with_vtrace) == ("impact", True)
    assert config.target_update_every >= 8


@pytest.mark.parametrize("family", ["doom", "atari", "pixels"])
def test_every_algorithm_gets_the_same_preprocessing(family):
    names = "pixel_mean", "pixel_scale", "motion_gain", "color_gain", "patch_mean_gain", "stretch_pixels"
    configs = [make_config(family, algo=algo) for algo in ALGORITHMS]
    assert len({tuple(getattr(config, name) for name in names) for config in configs}) == 1


@given(cores=st.integers(1, 256), device=st.sampled_from(["cpu", "cuda"]))
def test_a_preset_fixes_the_work_on_any_machine(cores, device):
    c = make_config("doom", Hardware(cores, device, bf16=False), preset="benchmark")
    assert (c.num_envs, c.rollout, c.batch_size, c.num_epochs, c.appo_form) == (32, 32, 1024, 1, "clipped")
    assert 1 <= c.num_workers <= cores


def test_choices_follow_the_machine():
    small, gpu = make_config("doom"), make_config("doom", Hardware(16, "cuda", bf16=True))
    assert (small.num_workers, small.inference, small.precision) == (2, "local", "fp32")
    assert (gpu.num_workers, gpu.inference, gpu.precision) == (13, "central", "bf16")
    assert make_config("doom", Hardware(2, "cpu", bf16=True)).precision == "bf16"
    assert make_config("discrete", Hardware(2, "cpu", bf16=True)).precision == "fp32"


@pytest.mark.parametrize(
    ("cores", "given", "workers_and_threads"),
    [
        (2, {}, (1, 1)),
        (12, {}, (4, 8)),
        (2, {"replay_ratio": 8}, (1, 2)),
        (2, {"preset": "reference"}, (1, 2)),
        (2, {"serial_mode": True}, (1, 2)),
        (12, {"batch_size": 16}, (4, 2)),
    ],
    ids=str,
)
def test_a_replays_learner_shares_the_workers_cores_only_if_they_mostly_wait(cores, given, workers_and_threads):
    c = make_config("atari", Hardware(cores, "cpu", bf16=False), algo="dqn", **given)
    assert (c.num_workers, c.learner_threads) == workers_and_threads


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"num_workers": 3, "num_envs_per_worker": 5}, {"num_envs": 15}),
        ({"num_envs": 1}, {"num_workers": 1}),
        ({"preset": "benchmark", "num_envs_per_worker": 4}, {"num_workers": 8, "num_envs": 32}),
        ({"preset": "benchmark", "num_workers": 3}, {"num_envs": 32}),
        ({"preset": "benchmark", "batch_size": 64}, {"batch_size": 64}),
        ({"rollout": 50}, {"batch_size": 250}),
        ({"batch_size": 500}, {"rollout": 25}),
        ({"train_for_seconds": 5}, {"train_for_steps": None}),
        ({"train_for_steps": None}, {"train_for_steps": None}),
        ({"appo_form": "clipped"}, {"with_vtrace": False, "use_kl_loss": False}),
        ({"kl_target": 0.04}, {"use_kl_loss": True}),
        ({"circular_buffer_size": 16, "num_epochs": 32}, {"target_update_every": 512}),
    ],
)
def test_automatic_settings_fit_the_given_ones(given, expected):
    assert expected.items() <= chosen(make_config("doom", **given)).items()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"batch_size": 100, "rollout": 32}, "multiple of --rollout=32, such as 96"),
        ({"num_workers": 4, "num_envs": 2}, "more than the 2 envs"),
        ({"num_envs": 7, "num_envs_per_worker": 2}, "only one of the two"),
        ({"lr_schedule": "linear_decay", "stop_at_score": 1}, "needs an end"),
    ],
)
def test_settings_that_clash(given, message):
    with pytest.raises(SettingsError, match=message):
        make_config("continuous", **given)


@given(count=st.integers(1, 100), parts=st.integers(1, 20))
def test_envs_are_split_evenly(count, parts):
    shards = split_evenly(range(count), parts)
    assert [i for shard in shards for i in shard] == list(range(count))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_pinning_keeps_to_the_allowed_cores():
    assert assign_cores(make_config("doom"), [2, 3], 2) == ([[2], [3]], None)
    assert assign_cores(make_config("doom"), [0, 1, 2, 3], 2) == ([None, None], None)
    eight = make_config("doom", Hardware(8, "cpu", bf16=False))
    assert assign_cores(eight, list(range(8, 16)), 8) == ([[8], [9], [10], [11]], [12, 13, 14, 15])


@pytest.mark.parametrize(
    ("cgroups", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "1000"}),
        (
            "2:cpu,cpuacct:/job\n1:memory:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "1000",
            },
        ),
    ],
)
def test_cgroup_limits_are_followed(cgroups, files, tmp_path, monkeypatch):
    for name, text in (files | {"cgroups": cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "cgroups")
    monkeypatch.setattr(machine, "allowed_cores", lambda: list(range(64)))
    assert machine.usable_cores() == 1
    assert machine.available_memory() <= 1000


@pytest.mark.parametrize(
    ("given", "costs", "expected"),
    [
        ({}, EnvCosts(step_seconds=1e-3), (16, 32, 512)),
        ({}, EnvCosts(step_seconds=0.03), (8, 32, 256)),
        ({}, EnvCosts(step_seconds=20), (2, 8, 16)),
        ({"num_envs": 6, "batch_size": 64}, EnvCosts(step_seconds=20), (6, 32, 64)),
        ({}, EnvCosts(nbytes=2**30), (4, 32, 512)),
        ({}, EnvCosts(nbytes=2**33), (1, 32, 512)),
        ({}, EnvCosts(width=6), (12, 32, 512)),
        ({"num_envs": 7}, EnvCosts(width=6), (12, 32, 512)),
        ({"num_envs_per_worker": 1}, EnvCosts(width=6), (12, 32, 512)),
        ({"algo": "a2c", "num_envs": 3, "batch_size": 16}, EnvCosts(), (3, 16, 48)),
        ({"num_envs": 256}, EnvCosts(), (256, 32, 4096)),
        ({"num_envs_per_worker": 128}, EnvCosts(), (256, 32, 4096)),
        ({"algo": "a3c", "num_envs": 3, "rollout": 32}, EnvCosts(), (3, 32, 64)),
        ({"algo": "a3c", "num_envs": 3}, EnvCosts(), (3, 64, 128)),
    ],
)
def test_sizes_follow_the_envs_costs(given, costs, expected):
    c = make_config(hardware=Hardware(2, "cpu", False, free_bytes=2**33), costs=costs, **given)
    assert (c.num_envs, c.rollout, c.batch_size) == expected


@pytest.mark.parametrize(
    "given", [{"algo": "ppo"}, {"async_rl": False}, {"serial_mode": True}, {"preset": "reference"}]
)
def test_a_reproducible_run_depends_on_no_measurement(given):
    hardware = Hardware(2, "cpu", False, free_bytes=2**33)
    assert make_config("discrete", hardware, EnvCosts(1, 20, 2**33), **given) == make_config(**given)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_rollout_is_per_env_whatever_the_env_count(algo):
    assert {make_config(algo=algo, rollout=20, num_envs=count).rollout for count in (1, 7, 320)} == {20}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"algo": "ppo", "async_rl": True}, "use --algo appo"),
        ({"algo": "a3c", "async_rl": False}, "use --algo a2c"),
        ({"algo": "a3c", "inference": "central"}, "acts and trains on a CPU core"),
        ({"algo": "ppo", "with_vtrace": True}, "fresh data only"),
        ({"algo": "a2c", "num_epochs": 2}, "each step once"),
        ({"eval_video": True}, "Add --eval_every_steps"),
    ],
)
def test_an_algorithm_refuses_incompatible_settings(given, message):
    with pytest.raises(SettingsError, match=message):
        plan_run(**given)


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("cores", [1, 3, 16, 64])
def test_a_cheap_env_gets_as_many_updates_on_any_machine(algo, cores):
    usual = make_config(algo=algo).num_envs
    assert usual - cores < make_config(hardware=Hardware(cores, "cpu", False), algo=algo).num_envs <= usual
