"""Custom envs, encoders and algorithms, callbacks, warm starts and the sampler."""

import asyncio
import runpy
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from helpers import (
    PROCESSES,
    QUICK,
    ROOT,
    USER_ENVS,
    command,
    flags,
    in_process,
    load,
    make_config,
    random_trajectory,
    read_json,
    read_lines,
)
from torch import nn

import asyncrl
from asyncrl.core.spaces import Spaces
from asyncrl.learners.base import make_algorithm

OWN_ALGORITHM = ROOT / "examples/own_algorithm.py"


def test_an_encoder_gets_floats_nested_as_the_space_is():
    seen = []

    class Looking(nn.Module):
        def forward(self, obs):
            seen.append(obs)
            return obs["pair"][0]

    asyncrl.register_encoder("looking", lambda space: Looking())
    space = Dict(pair=Tuple((Discrete(3, start=1), Box(-9, 9, (2, 5)))), picture=Box(0, 255, (16, 20, 3), np.uint8))
    algorithm = make_algorithm(make_config("pixels", encoder="looking", rollout=1), Spaces(space, Discrete(2)))
    timesteps, obs = random_trajectory(algorithm, algorithm.build_model(), 4), seen[-1]
    assert obs["pair"][0].argmax(1).tolist() == (timesteps["obs['pair'][0]"][-1] - 1).tolist()
    np.testing.assert_allclose(obs["pair"][1], timesteps["obs['pair'][1]"][-1].clip(-5, 5), atol=1e-4)
    np.testing.assert_allclose(
        obs["picture"], (timesteps["obs['picture']"][-1].transpose(0, 3, 1, 2) - 64.0) / 48, atol=1e-5
    )


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (lambda space: nn.Linear(7, 2), "failed in a trial.*shapes cannot be multiplied"),
        (lambda space: nn.Flatten(0), r"must return \[N, features\]. For N=3 it returned \[12\]"),
        (lambda space: 5, "must be a torch.nn.Module"),
        (None, "has not been registered. Name the file that does so with --plugin"),
    ],
)
def test_a_bad_encoder_is_refused_before_anything_starts(encoder, message):
    if encoder:
        asyncrl.register_encoder("mine", encoder)
    with pytest.raises(asyncrl.SettingsError, match=f"(?s){message}"):
        asyncrl.run(env="toy_discrete", encoder="mine")
    assert not list(Path().iterdir())


def test_a_frozen_layer_stays_frozen_and_batch_norm_acts_on_one_env():
    def encoder(space):
        frozen = nn.Linear(4, 8).requires_grad_(False)
        return nn.Sequential(frozen, nn.BatchNorm1d(8), nn.Linear(8, 8))

    asyncrl.register_encoder("mine", encoder)
    settings = QUICK | {"env": "toy_discrete", "encoder": "mine", "num_envs": 1, "experiment": "run"}
    before, after = (load(asyncrl.run(**settings, train_for_steps=steps).run_dir)["model"] for steps in (64, 256))
    names = (f"towers.0.encoder.own.{layer}.weight" for layer in (0, 2))
    assert [torch.equal(before[name], after[name]) for name in names] == [True, False]


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(asyncrl.SettingsError, match="built in"):
        asyncrl.register_env("doom_battle", dict)
    with pytest.raises(asyncrl.SettingsError, match="built in"):
        asyncrl.register_algorithm("PPO", runpy.run_path(str(OWN_ALGORITHM))["OneStep"])


def test_a_plugin_reaches_every_worker_and_is_never_imported_for_a_run_that_only_names_it(capsys):
    parts = (
        Path(ROOT, "examples", name).read_text().partition("if __name__")[0]
        for name in ("own_encoder.py", OWN_ALGORITHM)
    )
    Path("mine.py").write_text("".join(parts) + "open('imported', 'w').close()\n")
    custom = {
        "plugin": "mine.py",
        "env": "two_lamps",
        "encoder": "gated",
        "algo": "One_Step",
        "encoder_kwargs": {"size": 7},
    }
    settings = PROCESSES | {"num_workers": 1, "inference": "central", "eval_every_steps": 10**6, "train_for_steps": 300}
    done = command("train", *flags(**custom, **settings, experiment="run"))
    assert done.returncode == 0 and "Evaluation at" in done.stdout, done.stderr
    assert load("train_dir/run")["model"]["head.logits.weight"].shape == (2, 7)
    assert read_lines("train_dir/run")[-1]["algo/entropy"] > 0

    Path("imported").unlink()
    lines = ["evaluate train_dir/run", "export train_dir/run", "train --experiment run --train_for_steps 400"]
    assert [in_process(*line.split()) for line in (*lines, "train --config train_dir/run/config.json")] == [2] * 4
    assert capsys.readouterr().err.count("If you trust it, add --plugin mine.py") == 4
    assert in_process("report", "train_dir", "--out", "table.csv") == 0
    assert not Path("imported").exists()
    resume = f"{lines[2]} --serial_mode --inference local"
    assert [in_process(*line.split(), "--plugin", "mine.py") for line in (*lines[:2], resume)] == [0, 0, 0]


def test_a_custom_algorithm_learns_and_is_told_of_a_wrong_loss():
    one_step = runpy.run_path(str(OWN_ALGORITHM))["OneStep"]
    run = asyncrl.run(**QUICK, algo="one_step", env="toy_discrete", gamma=0.5, learning_rate=1e-2, train_for_steps=4000)
    assert asyncrl.evaluate_run(run.run_dir, deterministic=True)["mean"] == 1
    asyncrl.register_algorithm("scalar", type("Scalar", (one_step,), {"loss": lambda _, x, batch: {"loss": x.mean()}}))
    with pytest.raises(asyncrl.RunError, match=r"Scalar.loss must return .* \[8, 4\]"):
        asyncrl.run(**QUICK, algo="scalar", env="toy_discrete", train_for_steps=100)


class Lengthening(asyncrl.Callback):
    def __init__(self):
        self.calls = []

    def on_start(self, run):
        self.calls.append(("start", run.metrics["steps"]))
        run.set_envs(length=5)

    def on_metrics(self, run, metrics):
        if metrics["length_mean"] == 5:
            run.set_envs(length=7)
            self.calls.append(("mean length", 5))
        if metrics["length_mean"] == 7 and metrics["restarts"]:
            run.stop()
        return {"twice": 2 * metrics["steps"], "unknown": None}

    def on_end(self, run, summary):
        self.calls.append(("end", summary["outcome"]))


@pytest.mark.parametrize("placement", [QUICK, PROCESSES])
def test_a_callback_changes_the_envs_even_rebuilt_ones_adds_a_metric_and_stops_the_run(placement):
    callback, env = Lengthening(), {"env": f"{USER_ENVS}:Faulty", "env_kwargs": {"marker": "broke", "at": 300}}
    result = asyncrl.run(**placement, **env, train_for_seconds=200, callbacks=[callback])
    assert list(dict.fromkeys(callback.calls)) == [("start", 0), ("mean length", 5), ("end", "stopped")]
    assert (result.summary["length_mean"], result.summary["restarts"]) == (7, 1)
    assert read_lines(result.run_dir)[-1]["custom/twice"] == 2 * load(result.run_dir)["progress"]["steps"]


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_set_envs_reaches_into_vector_envs(mode):
    def run(**attributes):
        setter = type("Setter", (asyncrl.Callback,), {"on_start": lambda _, run: run.set_envs(**attributes)})
        envs = lambda: gymnasium.make_vec("CartPole-v1", 2, mode)  # noqa: E731
        return asyncrl.run(**QUICK, env=envs, train_for_steps=200, callbacks=[setter()]).summary

    assert run(theta_threshold_radians=0.0)["length_mean"] == 1
    with pytest.raises(asyncrl.RunError, match="has no attribute 'lenght'"):
        run(lenght=1)


def test_a_callback_that_raises_fails_the_run_which_still_saves():
    broken = type("Broken", (asyncrl.Callback,), {"on_metrics": lambda *_: 1 / 0})
    with pytest.raises(asyncrl.RunError, match=r"(?s)Broken.on_metrics failed.*ZeroDivisionError"):
        asyncrl.run(**QUICK, env="toy_discrete", experiment="run", callbacks=[broken()])
    assert read_json("train_dir/run/summary.json")["outcome"] == "failed"
    assert load("train_dir/run")["progress"]["steps"] > 0
    with pytest.raises(asyncrl.SettingsError, match="instances of"):
        asyncrl.run(env="toy_discrete", callbacks=[broken])


def test_a_warm_start_takes_the_network_and_what_fits_of_its_weights(capsys):
    first = asyncrl.run(**QUICK, env="toy_discrete", use_rnn=True, rnn_size=24, train_for_steps=200).run_dir
    frozen = QUICK | {"init_from": first, "learning_rate": 0, "train_for_steps": 64, "seed": 1}
    second = asyncrl.run(**frozen, env="CartPole-v1", experiment="second")
    old, new = load(first)["model"], load(second.run_dir)["model"]
    kept = {name for name in new if "_head" not in name and name.endswith(("weight", "bias"))}
    # The statistics of the returns rescale the value head.
    assert torch.cosine_similarity(old["value_head.weight"], new["value_head.weight"]) == pytest.approx(1)
    assert all(torch.equal(old[name], new[name]) for name in kept) and any("from_state" in name for name in kept)
    assert "start afresh: action_head." in capsys.readouterr().out
    assert second.summary["steps"] < 100
    with pytest.raises(asyncrl.SettingsError, match="would be emptied"):
        asyncrl.run(**frozen, env="CartPole-v1", experiment=first.name, restart_behavior="overwrite")
    shutil.rmtree(first)
    assert asyncrl.run(experiment="second", train_for_steps=128).summary["steps"] >= 128
    with pytest.raises(asyncrl.SettingsError, match="There is no run at"):
        asyncrl.run(**frozen, env="CartPole-v1")


@pytest.mark.parametrize("placement", [QUICK, PROCESSES])
def test_the_sampler_acts_with_the_callers_weights_and_leaves_nothing(placement):
    async def sample():
        settings = placement | {"async_rl": False, "rollout": 8, "batch_size": 32, "normalize_input": False}
        async with asyncrl.Sampler(**settings, env="toy_memory", use_rnn=True) as sampler:
            batches = []
            async for batch in sampler:
                torch.testing.assert_close(sampler.evaluate(batch)["log_prob"][:-1], batch["log_prob"][:-1])
                sampler.model.action_head.bias.data[len(batches) % 2] += 100 * (1 + len(batches))
                if len(batches := [*batches, batch]) == 3:
                    return batches, sampler.metrics

    before = set(psutil.Process().children())
    batches, metrics = asyncio.run(sample())
    assert [batch["action"][:-1].unique().tolist() for batch in batches[1:]] == [[0], [1]]
    assert (batches[0]["reward"].shape, metrics["steps"]) == ((9, 4), 96)
    assert not [p for p in set(psutil.Process().children()) - before if "resource_tracker" not in " ".join(p.cmdline())]
    assert not list(Path().iterdir())


def test_the_sampler_lowers_a_q_learners_epsilon():
    async def sample():
        async with asyncrl.Sampler(**QUICK, algo="dqn", env="toy_discrete", train_for_steps=200) as sampler:
            return [sampler.evaluate(batch) async for batch in sampler], sampler

    results, sampler = asyncio.run(sample())
    assert float(sampler.model.epsilon) == pytest.approx(sampler.config.epsilon_final)
    assert all((x["q"] <= x["value"]).all() and x["q"].requires_grad for x in results)


def test_the_sampler_raises_what_ended_its_workers():
    async def sample():
        async with asyncrl.Sampler(**QUICK, env=f"{USER_ENVS}:Faulty", env_kwargs={"at": 6}) as sampler:
            return [batch async for batch in sampler]

    with pytest.raises(asyncrl.RunError, match=r"(?s)rollout 0 failed.*the simulator blew up"):
        asyncio.run(sample())


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--env_frameskip=2", "frame skip of 1"), ("--wide_aspect_ratio=True", "4:3")],
)
def test_a_flag_of_sample_factory_that_cannot_be_honoured_is_refused(flag, message, capsys):
    assert in_process("train", "--env=toy_discrete", flag) == 2
    assert message in capsys.readouterr().err


def test_sample_factorys_battle_command_runs():
    """As it is documented, and then made smaller by later flags."""
    line = (
        "--env=doom_battle --train_for_env_steps=4000000000 --algo=APPO --env_frameskip=4 --use_rnn=True "
        "--batch_size=2048 --wide_aspect_ratio=False --num_workers=20 --num_envs_per_worker=20 --num_policies=1 "
        "--max_grad_norm=0.0 --experiment=doom_battle "
        "--num_workers=1 --num_envs_per_worker=2 --batch_size=64 --train_for_env_steps=256 --serial_mode"
    )
    assert in_process("train", *line.split()) == 0
    assert read_json("train_dir/doom_battle/summary.json")["frames"] >= 256
