"""`asyncrl.Extension`, as a user would write one, and the built-in ones."""

import itertools
import json
import runpy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import PROCESSES, QUICK, ROOT, load, make_config, plan_run, random_trajectory
from torch import nn

import asyncrl
from asyncrl.core.spaces import Spaces
from asyncrl.extensions.batch import ExtensionBatch
from asyncrl.extensions.kickstart import Kickstart
from asyncrl.extensions.registry import build_extensions
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import make_algorithm
from asyncrl.learners.communicator import Communicator
from asyncrl.runs.record import make_record

REPLAY = {"replay_start": 64, "replay_ratio": 4, "replay_capacity": 4000}
LEARNERS = {
    "appo": {},
    "ppo": {},
    "impala": {"use_rnn": True},
    "pqn": {},
    "dqn": REPLAY,
    "r2d2": REPLAY | {"sequence_length": 8, "burn_in": 2},
}


class Hidden(gymnasium.Env):
    """It pays nothing. `info` has twice the observation's first element. Some episodes are cut off."""

    observation_space, action_space = Box(-1, 1, (2,)), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        obs, info = self.observe()
        return obs, 0.0, self.np_random.random() < 0.1, self.np_random.random() < 0.1, info

    def observe(self):
        obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return obs, {"double": 2 * obs[:1], "name": "text"}


class Probe(asyncrl.Extension):
    info_keys, capturable = ("double",), True

    def setup(self, source="features"):
        self.source = source
        self.head = nn.Linear(self.feature_size if source == "features" else self.encoder_size, 1)

    def loss(self, batch):
        error = (self.head(getattr(batch, self.source)) - batch["info/double"]).squeeze(-1)
        return {"loss": error.square(), "misaligned": (batch["info/double"][..., 0] - 2 * batch["obs"][..., 0]).abs()}


class PaysForOne(asyncrl.Extension):
    capturable = True

    def reward(self, batch):
        return batch["action"][:-1, :, 0]


@pytest.fixture(autouse=True)
def registered():
    asyncrl.register_extension("probe", Probe)
    asyncrl.register_extension("pays", PaysForOne)


@pytest.mark.parametrize("algo", LEARNERS)
def test_a_loss_and_a_reward_are_learnt_saved_and_resumed(algo):
    settings = QUICK | LEARNERS[algo] | {"algo": algo, "env": Hidden, "extensions": "probe pays", "experiment": "run"}
    settings |= {"gamma": 0.5, "learning_rate": 3e-3, "lr_schedule": "constant"}
    result = asyncrl.run(**settings, train_for_steps=4000)
    summary, saved = result.summary, load(result.run_dir)["learner"]
    assert summary["probe/loss"] < 0.3 and summary["probe/misaligned"] == 0  # the labels' variance is 1.33
    assert (summary["update_mode"], summary["score_mean"]) == ("graph", 0)
    resumed = load(asyncrl.run(**settings | {"learning_rate": 0}, train_for_steps=4300).run_dir)["learner"]
    torch.testing.assert_close(resumed["extensions"], saved["extensions"])
    assert resumed["optimizer of probe"]["steps"] == resumed["updates"] > saved["updates"]
    asyncrl.core.plugins.REGISTERED["extensions"].clear()  # the policy needs none of them
    policy, env = asyncrl.load_policy(result.run_dir), Hidden()
    assert np.mean([policy.act(env.reset(seed=i)[0], deterministic=True)[0] for i in range(20)]) > 0.9


def test_its_gradient_reaches_the_encoder():
    def encoder_after(**settings):
        no_other_loss = {"exploration_loss_coeff": 0, "use_kl_loss": False}
        run = asyncrl.run(**QUICK, **settings, **no_other_loss, env=Hidden, train_for_steps=200).run_dir
        return load(run)["model"]["towers.0.encoder.vector.0.weight"]

    plain, extended = (
        encoder_after(),
        encoder_after(extensions="probe", extension_kwargs={"probe": {"source": "encoder_features"}}),
    )
    assert torch.equal(plain, encoder_after(learning_rate=0)) and not torch.allclose(plain, extended)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_info_lines_up_with_the_observations_of_a_vector_env(mode):
    def envs():
        return SyncVectorEnv([Hidden] * 4, autoreset_mode=mode)

    summary = asyncrl.run(**QUICK, env=envs, extensions="probe", train_for_steps=600).summary
    assert summary["probe/misaligned"] == 0 < summary["probe/loss"]


def test_it_reaches_worker_processes_and_a_population_copies_it():
    population = {"with_pbt": True, "num_policies": 2, "pbt_period_env_steps": 500, "pbt_replace_reward_gap": 0}
    example = ROOT / "examples/own_extension.py"
    runpy.run_path(str(example))
    settings = PROCESSES | population | {"env": f"{example}:WithEnergy", "extensions": "energy", "seed": 0}
    summary = asyncrl.run(**settings, intrinsic_reward="rnd", train_for_steps=6000).summary
    assert sum(policy["pbt/copies"] for policy in summary["policies"]) > 0
    assert all(policy["energy/error"] < 0.5 and policy["rnd/reward_size"] > 0 for policy in summary["policies"])


def test_one_can_be_added_on_resuming_but_not_reshaped():
    settings = QUICK | {"env": Hidden, "experiment": "run", "use_rnn": True, "rnn_size": 8}
    asyncrl.run(**settings, train_for_steps=100)
    assert "probe/loss" in asyncrl.run(**settings, extensions="probe", train_for_steps=200).summary
    with pytest.raises(asyncrl.SettingsError, match="'probe' does not fit the checkpoint"):
        asyncrl.run(**settings, extension_kwargs={"probe": {"source": "encoder_features"}}, train_for_steps=300)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"loss": lambda _, batch: {"loss": batch.features}}, r"loss's 'loss' must be a tensor of shape \[2, 5\]"),
        ({"loss": lambda _, batch: batch["reward"]}, "must return a dict"),
        ({"loss": lambda _, batch: {"loss": batch["rewards"]}}, "no field 'rewards'"),
        ({"reward": lambda _, batch: batch["reward"]}, r"reward must be a tensor of shape \[2, 5\]"),
        ({"transform": lambda _, batch: {"obs": batch["obs"][0]}}, "transform's 'obs' must be"),
        ({"info_keys": ("duoble",)}, "gives no numbers of that name.*double"),
        ({"info_keys": ("name",)}, "gives no numbers of that name"),
        ({"setup": lambda _, size: None}, "missing 1 required"),
    ],
)
def test_a_wrong_one_is_refused_before_any_worker_starts(members, message):
    asyncrl.register_extension("wrong", type("Wrong", (asyncrl.Extension,), members))
    with pytest.raises(asyncrl.SettingsError, match=f"(?s){message}"):
        plan_run(env=Hidden, extensions="wrong")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"extensions": "prob"}, "has not been registered.*probe"),
        ({"extensions": "probe", "extension_kwargs": {"source": "features"}}, "not in --extensions"),
        ({"extensions": "probe", "algo": "a3c"}, "cannot share the weights"),
        ({"augment": "random_shift"}, "no image to shift"),
        ({"teacher": "nowhere"}, "nowhere"),
        ({"teacher": ROOT / "tests/released/v1_appo_gru"}, "does not fit"),
        ({"intrinsic_reward_coeff": 3}, "Add --intrinsic_reward"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        plan_run(env=Hidden, **settings)


def test_default_shifts_can_be_turned_off_and_do_not_follow_a_config_to_an_env_without_images(tmp_path):
    plan = plan_run(algo="btr", env="atari_pong", num_envs=2)
    assert plan.config.augment == "random_shift"
    (path := tmp_path / "config.json").write_text(json.dumps(make_record(plan.config, plan.auto, "atari")))
    assert plan_run(path, augment="none").config.augment is None
    assert plan_run(path, env="CartPole-v1").config.augment is None


def test_one_that_does_not_opt_in_runs_eagerly():
    asyncrl.register_extension("plain", type("Plain", (Probe,), {"capturable": False}))
    assert asyncrl.run(**QUICK, env=Hidden, extensions="plain", train_for_steps=600).summary["update_mode"] == "eager"


def built(spaces, family, **settings):
    algorithm = make_algorithm(make_config(family, rollout=4, batch_size=32, **settings), spaces)
    return algorithm, algorithm.build_model()


def as_batch(model, trajectory):
    fields = {name: torch.from_numpy(x) for name, x in trajectory.items()}
    state = fields.pop("state")
    return ExtensionBatch(fields, model, state, None, lambda x: x, torch.zeros(()), torch.Generator().manual_seed(0))


@pytest.mark.parametrize("use_rnn", [False, True])
@pytest.mark.parametrize(("shape", "axes"), [((16, 18, 3), (0, 1)), ((2, 16, 18), (1, 2)), ((2, 16, 18, 3), (1, 2))])
def test_a_random_shift_is_a_crop_of_the_padded_image(shape, axes, use_rnn):
    spaces = Spaces(Box(0, 255, shape, np.uint8), Discrete(2))
    algorithm, model = built(spaces, "pixels", augment="random_shift", augment_pixels=1, use_rnn=use_rnn)
    trajectory = random_trajectory(algorithm, model, 40)
    shifted = build_extensions(algorithm, model)["random_shift"].transform(as_batch(model, trajectory))["obs"].numpy()

    def moved(image, shifts):
        for axis, shift in zip(axes, shifts, strict=True):
            image = image.take(np.clip(np.arange(shape[axis]) + shift, 0, shape[axis] - 1), axis)
        return image

    found = {}
    for t, b in np.ndindex(5, 40):
        candidates = itertools.product((-1, 0, 1), repeat=2)
        [found[t, b]] = [x for x in candidates if np.array_equal(moved(trajectory["obs"][t, b], x), shifted[t, b])]
    assert len(set(found.values())) == 9
    assert all(found[t, b] == found[0, b] for t, b in found) == use_rnn


@pytest.mark.parametrize("algo", ["appo", "dqn"])
def test_images_are_learnt_under_random_shifts(algo):
    settings = QUICK | LEARNERS[algo] | {"algo": algo, "gamma": 0.5, "learning_rate": 2e-3, "augment_pixels": 1}
    result = asyncrl.run(**settings, env="toy_image", augment="random_shift", train_for_steps=4000)
    assert result.summary["update_mode"] == "graph"
    assert asyncrl.evaluate_run(result.run_dir, deterministic=True)["mean"] > 0.9


def test_rnd_pays_for_observations_unlike_those_that_it_has_trained_on():
    algorithm, model = built(
        Spaces(Box(0, 1, (6,)), Discrete(2)), "discrete", intrinsic_reward="rnd", normalize_input=False
    )
    learner, familiar = build_learner(algorithm, model, Communicator()), random_trajectory(algorithm, model, 8)
    familiar["reward"][:], familiar["first"][:] = 0, False
    [add_rewards] = learner.recipe.on_arrival
    assert not add_rewards(familiar)["reward"].any()
    while learner.updates < 600:
        learner.update(1e-3) if learner.ready() else learner.add(familiar)
    novel = familiar | {"obs": familiar["obs"] - 1}
    valid = familiar["valid"][:-2] & familiar["valid"][1:-1]  # the steps whose next observation it has trained on
    assert not familiar["reward"].any()
    assert add_rewards(novel)["reward"][:-2][valid].min() > 0 > add_rewards(familiar)["reward"][:-2][valid].max()


@pytest.mark.parametrize(("teacher", "student"), [("appo", "ppo"), ("appo", "dqn"), ("dqn", "appo")])
def test_a_student_without_rewards_learns_from_its_teacher(teacher, student):
    settings = QUICK | {"env": "toy_discrete", "learning_rate": 3e-3, "gamma": 0.5}
    run = asyncrl.run(**settings | LEARNERS[teacher], algo=teacher, train_for_steps=3000).run_dir
    settings |= LEARNERS[student] | {"algo": student, "reward_scale": 0, "teacher": run}
    result = asyncrl.run(**settings, teacher_steps=4000, train_for_steps=2000)
    assert result.summary["teacher/agreement"] > 0.7 and result.summary["update_mode"] == "graph"
    assert asyncrl.evaluate_run(result.run_dir, deterministic=True)["mean"] > 0.9


def test_the_teachers_weight_falls_and_then_it_no_longer_runs(monkeypatch):
    settings, seen, loss = QUICK | {"env": "toy_discrete", "update_mode": "eager"}, [], Kickstart.loss

    def watched(extension, batch):
        terms = loss(extension, batch)
        seen.append((int(batch.steps), (terms["loss"].sum() / terms["divergence"].sum()).item()))
        return terms

    teacher = asyncrl.run(**settings, train_for_steps=200).run_dir
    monkeypatch.setattr(Kickstart, "loss", watched)
    asyncrl.run(**settings, teacher=teacher, teacher_coeff=2, train_for_steps=640)
    steps, weights = np.array(seen[1:]).T  # the first is the trial
    assert steps.max() == 288 and weights == pytest.approx(2 * (1 - steps / 320))


@pytest.mark.full
def test_rnd_finds_the_goal_that_plain_appo_does_not():
    def score(**settings):
        task = {"env": "MountainCarContinuous-v0", "serial_mode": True, "seed": 0, "train_for_steps": 300_000}
        return asyncrl.evaluate_run(asyncrl.run(**task, **settings).run_dir, deterministic=True, episodes=10)["mean"]

    assert score() < 0 and score(intrinsic_reward="rnd") > 85


def test_a_teacher_that_is_added_late_starts_its_own_count_and_is_never_deleted():
    settings = QUICK | {"env": "toy_discrete", "intrinsic_reward": "rnd"}
    teacher = asyncrl.run(**settings, experiment="teacher", use_prev_action_reward=True, train_for_steps=100).run_dir
    asyncrl.run(**settings, experiment="student", train_for_steps=600)
    summary = asyncrl.run(experiment="student", teacher=teacher, teacher_steps=500, train_for_steps=800).summary
    assert summary["teacher/loss"] > 0.5 * summary["teacher/divergence"] > 0
    with pytest.raises(asyncrl.SettingsError, match="--teacher is inside"):
        asyncrl.run(**settings, experiment="teacher", teacher=teacher, restart_behavior="overwrite")
    with pytest.raises(asyncrl.SettingsError, match="Add --use_prev_action_reward"):
        plan_run(algo="dqn", teacher=teacher)


def test_a3cs_workers_share_the_teachers_fade():
    settings = QUICK | {"env": "toy_discrete"}
    teacher = asyncrl.run(**settings, train_for_steps=300).run_dir
    del settings["batch_size"]
    summary = asyncrl.run(
        **settings, algo="a3c", num_workers=4, teacher=teacher, teacher_steps=400, train_for_steps=1200
    ).summary
    assert summary["teacher/loss"] < 0.35 * summary["teacher/divergence"]
