"""`env_kwargs`, `algo_kwargs` and `encoder_kwargs` are the same value wherever they are read."""

import collections
import json
import math
import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import QUICK, ROOT, in_process, load, plan_run
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.config.fields import coerce
from asyncrl.config.files import read_settings_file
from asyncrl.config.plain_values import encode_settings
from asyncrl.config.settings import Config
from asyncrl.runner.plan import make_plan
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.record import recorded_settings

AWKWARD = {"table": {1: 0.5, "1": None, 2.5: [True]}, "shape": (3, (4,)), "limits": [math.nan, -math.inf, 1.0]}
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text("ab1")
VALUES = st.recursive(SCALARS, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(SCALARS.filter(bool), x))


class Noting(gymnasium.Env):
    """Writes down the arguments that it gets."""

    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)

    def __init__(self, **kwargs):
        with Path("seen.txt").open("a") as file:
            print(repr(kwargs), file=file)
        kwargs["table"].clear()  # the next env must not see that

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, True, False, {}


def seen():
    lines = set(Path("seen.txt").read_text().splitlines())
    Path("seen.txt").unlink()
    return lines


@pytest.mark.parametrize("name", ["env_kwargs", "algo_kwargs", "encoder_kwargs"])
@given(value=VALUES)
def test_any_plain_value_survives_strict_json(name, value):
    text = json.dumps(encode_settings(coerce(Config, {name: {"x": value}})), allow_nan=False)
    assert repr(coerce(Config, json.loads(text))[name]) == repr({"x": value})


def test_the_env_gets_one_value_in_training_resuming_evaluating_repeating_and_on_another_rank(capsys):
    asyncrl.register_env("noting", Noting)
    run = asyncrl.run(**QUICK, env="noting", env_kwargs=AWKWARD, experiment="run", train_for_steps=32).run_dir
    for use in (
        lambda: None,
        lambda: asyncrl.run(experiment="run", train_for_steps=64),
        lambda: asyncrl.run(experiment="run", env_kwargs=AWKWARD, train_for_steps=96),
        lambda: asyncrl.evaluate_run(run, episodes=1),
        lambda: asyncrl.make_env(run),
        lambda: plan_run(run / "config.json"),
        lambda: make_plan({}, None, rank_0_record=RunFolder(run).read_record()),
    ):
        use()
        assert seen() == {repr(AWKWARD)}
    assert repr(recorded_settings(load(run)["config"])["env_kwargs"]) == repr(AWKWARD)
    assert "Changed env_kwargs" not in capsys.readouterr().out


def test_a_sweeps_trial_gets_the_files_value_and_is_then_known_as_finished(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)  # the trial imports this file
    settings = "".join(f"{name}: {value}\n" for name, value in QUICK.items())
    env_settings = f"env: '{__file__}:Noting'\ntrain_for_steps: 32\nenv_kwargs: {{table: {{1: .nan, a: .inf}}}}"
    Path("grid.yaml").write_text(settings + env_settings)
    assert in_process("sweep", "grid.yaml") == in_process("sweep", "grid.yaml") == 0
    assert seen() == {"{'table': {1: nan, 'a': inf}}"}
    assert "1 of them finished" in capsys.readouterr().out


def test_a_file_has_the_values_of_yaml_1_2():
    Path("settings.yaml").write_text(
        "env_kwargs: {country: NO, level: 010, open: 12:30, day: 2026-01-05, on: true, sign: =, rate: 1e-4,\n"
        "  table: {1: a, '1': b}}"
    )
    expected = {"country": "NO", "level": 10, "open": "12:30", "day": "2026-01-05", "on": True, "sign": "="}
    expected |= {"rate": 1e-4, "table": {1: "a", "1": "b"}}
    assert read_settings_file(Path("settings.yaml"))["env_kwargs"] == expected


@pytest.mark.parametrize(
    "value", [np.zeros(2), {1}, collections.defaultdict(int), collections.namedtuple("P", "x")(1), {(0, 1): 2}], ids=str
)
def test_a_value_that_could_not_be_read_back_is_refused(value):
    with pytest.raises(asyncrl.SettingsError, match="through a lambda"):
        coerce(Config, {"env_kwargs": {"x": value}})
