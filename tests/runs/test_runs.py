"""A run's folder: what is in it, resuming it, and opening those of other releases."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from helpers import QUICK, ROOT, USER_ENVS, load, make_config, read_json, read_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import asyncrl
from asyncrl.config.fields import settings_of
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.format import FORMAT_VERSION
from asyncrl.runs.progress import Progress
from asyncrl.system import machine

RELEASED = ROOT / "tests/released"
RUN = Path("train_dir/run")
PROMISED = {
    *("steps", "frames", "episodes", "updates", "seconds", "fps", "trained_steps", "score_mean", "return_mean"),
    *("policy_lag_mean", "learning_rate", "policy", "restarts", "target_updates"),
}


def train(**settings):
    return asyncrl.run(**QUICK | {"env": "toy_discrete", "experiment": "run", "train_for_steps": 320} | settings)


def resume(**settings):
    return asyncrl.run(experiment="run", **settings)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_a_run_writes(capsys):
    result = train(reward_scale=2)
    printed = capsys.readouterr().out.splitlines()
    assert printed[0] == printed[-1] == f"Run folder: {RUN.absolute()}"

    config = read_json(RUN / "config.json")
    assert set(settings_of(asyncrl.Config)) <= config.keys()
    assert "auto" not in config.values()
    assert "gamma" in config["auto"] and "seed" not in config["auto"]

    last, summary = read_lines(RUN)[-1], read_json(RUN / "summary.json")
    assert summary == result.summary
    assert {name: last[name] for name in PROMISED - {"fps"}} == {name: summary[name] for name in PROMISED - {"fps"}}
    assert (summary["steps"], summary["episodes"], summary["outcome"]) == (320, 80, "train_for_steps")
    assert summary["return_mean"] == pytest.approx(2 * summary["score_mean"])
    assert summary["fps"] == summary["frames"] / summary["seconds"]
    assert summary["parameters"] == 2 * (4 * 64 + 64 + 64 * 64 + 64) + 65 * 4 + 65
    assert summary["versions"]["torch"].startswith(torch.__version__.partition("+")[0])

    score = EventAccumulator(str(RUN)).Reload().Scalars("episode/score_mean")[-1]
    assert (score.step, score.value) == (320, pytest.approx(summary["score_mean"]))
    assert sorted(path.name for path in RUN.glob("checkpoints/*")) == ["best.pt", "step_000000000320.pt"]


def test_each_unnamed_run_gets_its_own_folder():
    folders = {train(experiment=None, train_for_steps=32).run_dir for _ in range(3)}
    assert len(folders) == 3


@pytest.mark.parametrize(
    ("limit", "reached"),
    [
        ({"train_for_env_steps": 100}, lambda s: s["frames"] == 128),
        ({"train_for_seconds": 0.3}, lambda s: s["seconds"] >= 0.3),
        ({"stop_at_score": 0.01}, lambda s: 100 <= s["episodes"] < 110),
    ],
    ids=["frames", "seconds", "score"],
)
def test_a_run_ends_at_its_first_limit(limit, reached):
    assert reached(train(train_for_steps="1B", **limit).summary)


def test_a_resume_goes_on_with_counters_settings_and_schedule(capsys):
    train(gamma=0.5, lr_schedule=[[0, 1e-3], [1280, 0]])
    before = load(RUN)
    summary = resume(train_for_steps=640, max_grad_norm=2).summary
    assert "Changed max_grad_norm from 1.0 to 2.0." in capsys.readouterr().out
    after = load(RUN)
    assert (summary["steps"], summary["episodes"], summary["learning_rate"]) == (640, 160, pytest.approx(5e-4))
    assert (after["config"]["gamma"], after["config"]["seed"], after["config"]["num_envs"]) == (0.5, 0, 4)
    assert after["learner"]["optimizer"]["steps"] == summary["updates"] > before["learner"]["updates"]
    assert after["progress"]["seconds"] > before["progress"]["seconds"]
    steps = [line["steps"] for line in read_lines(RUN)]
    assert steps == sorted(steps) and 320 in steps


def test_a_resume_starts_from_the_saved_weights():
    train(normalize_input=False, normalize_returns=False)
    before = load(RUN)["model"]
    resume(train_for_steps=640, learning_rate=0)
    torch.testing.assert_close(load(RUN)["model"], before, rtol=0, atol=0)


def test_a_resume_keeps_the_envs_and_chooses_workers_afresh(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    asyncrl.run(env="toy_discrete", experiment="run", train_for_steps=32, serial_mode=True, device="cpu")
    envs = read_json(RUN / "config.json")["num_envs"]
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    resume(serial_mode=False, train_for_steps=4000)
    config = read_json(RUN / "config.json")
    assert (config["num_envs"], config["num_workers"]) == (envs, 2)


def test_resuming_a_finished_run_says_so_and_changes_nothing(capsys):
    summary = train().summary
    before = contents(RUN)
    assert train().summary == summary
    assert "already finished" in capsys.readouterr().out
    assert contents(RUN) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_rnn": True}, "--use_rnn=True does not fit the checkpoint"),
        ({"env": "CartPole-v1"}, "CartPole-v1 does not fit the checkpoint"),
        ({"restart_behavior": "overwrite", "env": "Nothing-v0"}, "no env named"),
        ({"restart_behavior": "restart", "env": "toy_discrete", "num_envs": "1M", "rollout": "60K"}, "GiB of memory"),
    ],
)
def test_a_refused_start_loses_nothing(change, message):
    train()
    before = contents(RUN)
    with pytest.raises(asyncrl.SettingsError, match=message):
        resume(train_for_steps=640, **change)
    assert contents(RUN) == before


def test_restart_moves_the_old_run_aside_and_overwrite_deletes_only_its_files():
    train()
    before = load(RUN)
    assert train(restart_behavior="restart", train_for_steps=64).summary["steps"] == 64
    torch.testing.assert_close(load("train_dir/run_old1")["model"], before["model"])
    (RUN / "notes.txt").write_text("mine")
    assert train(restart_behavior="overwrite", train_for_steps=32).summary["steps"] == 32
    assert [line["steps"] for line in read_lines(RUN)] == [32]
    assert (RUN / "notes.txt").read_text() == "mine"


def test_a_folder_that_is_not_a_run_is_left_alone():
    RUN.mkdir(parents=True)
    (RUN / "thesis.tex").write_text("years of work")
    with pytest.raises(asyncrl.SettingsError, match="is not a run"):
        train(restart_behavior="overwrite")
    assert contents(RUN) == {Path("thesis.tex"): b"years of work"}


@pytest.mark.parametrize("name", ["../outside", "/absolute", ".", "two\nlines"])
def test_an_experiment_stays_inside_train_dir(name):
    with pytest.raises(asyncrl.SettingsError, match="inside train_dir"):
        train(experiment=name)


def test_two_runs_cannot_share_a_folder():
    train()
    with RunFolder(RUN).locked(), pytest.raises(asyncrl.SettingsError, match="Another run is using"):
        resume(train_for_steps=640)


def test_a_runs_config_repeats_it_in_a_new_folder():
    first = train()
    again = asyncrl.run(RUN / "config.json")
    assert again.run_dir != first.run_dir
    torch.testing.assert_close(load(again.run_dir)["model"], load(RUN)["model"], rtol=0, atol=0)


def test_only_the_newest_checkpoints_are_kept():
    for steps in (64, 128, 192):
        train(train_for_steps=steps)
    assert sorted(path.stem for path in RUN.glob("checkpoints/*")) == ["best", "step_000000000128", "step_000000000192"]


def test_after_a_kill_the_last_whole_checkpoint_and_metrics_are_used(capsys):
    train(train_for_steps=64)
    train(train_for_steps=128)
    newest = RUN / "checkpoints/step_000000000128.pt"
    newest.write_bytes(newest.read_bytes()[:1000])
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 1')
    assert train(train_for_steps=96).summary["steps"] == 96
    assert "is damaged. Using step_000000000064.pt" in capsys.readouterr().out
    assert [line["steps"] for line in read_lines(RUN)] == [32, 64, 96]
    assert load(RUN)["progress"]["steps"] == 96


def test_a_run_whose_checkpoints_are_all_damaged_never_starts_afresh():
    train()
    for name in ("step_000000000320.pt", "best.pt"):
        (RUN / "checkpoints" / name).write_text("")
    with pytest.raises(asyncrl.SettingsError, match="damaged"):
        resume(train_for_steps=640)


def test_the_best_score_is_never_a_lucky_few_and_survives_a_resume():
    def claims(progress, episodes, score):
        recent = {"score": [score] * episodes}
        progress.load_state_dict(progress.state_dict() | {"episodes": episodes, "recent": recent})
        return progress.claim_best(lambda: None)

    progress = Progress(make_config(), frame_skip=1)
    assert [claims(progress, *case) for case in [(2, 9.0), (100, 5.0), (200, 4.0), (300, 6.0)]] == [1, 1, 0, 1]
    resumed = Progress(make_config(), frame_skip=1)
    resumed.load_state_dict(progress.state_dict())
    assert not claims(resumed, 400, 5.5)


def test_with_no_episode_the_score_is_null_and_best_is_latest(capsys):
    result = train(env=f"{USER_ENVS}:Counter", env_kwargs={"length": math.pi})
    assert result.summary["score_mean"] is None
    assert "No episode has ended" in capsys.readouterr().out
    scores = asyncrl.evaluate_run(RUN, env=f"{USER_ENVS}:Counter", checkpoint="best", episodes=2, max_episode_steps=7)
    assert (scores["scores"], scores["capped"], scores["steps"]) == ([7, 7], 2, 320)


def test_files_from_a_newer_release_are_refused_with_the_reason():
    train()
    torch.save(load(RUN) | {"format_version": FORMAT_VERSION + 1}, RUN / "checkpoints/step_000000000999.pt")
    for opens in (lambda: asyncrl.load_policy(RUN), lambda: resume(train_for_steps=2000)):
        with pytest.raises(asyncrl.SettingsError, match="Upgrade asyncrl"):
            opens()
    (RUN / "config.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(asyncrl.SettingsError, match="Upgrade asyncrl"):
        resume()


def test_a_checkpoint_cannot_run_code():
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran").absolute(),)

    torch.save({"format_version": 1, "model": Payload()}, "strange.pt")
    with pytest.raises(asyncrl.SettingsError, match="not a checkpoint"):
        asyncrl.load_policy("strange.pt")
    assert not Path("ran").exists()


def test_the_current_format_has_a_released_sample():
    assert list(RELEASED.glob(f"v{FORMAT_VERSION}_*"))


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASED.glob("v*")))
def test_a_released_run_plays_as_it_did_and_resumes(name, capsys):
    shutil.copytree(RELEASED / name, RUN)
    expected, before = read_json(RUN / "expected.json"), read_json(RUN / "summary.json")
    policy, state = asyncrl.load_policy(RUN), None
    with asyncrl.make_env(RUN) as env:
        obs, _ = env.reset(seed=0)
        for action, value in zip(expected["actions"], expected["values"], strict=True):
            assert policy.value(obs, state) == pytest.approx(value, abs=1e-4)
            taken, state = policy.act(obs, state, deterministic=True)
            assert taken == pytest.approx(action, abs=1e-4)
            obs = env.step(taken)[0]
    after = resume(train_for_steps=before["steps"] + 256).summary
    assert after["updates"] > before["updates"]
    if "replay_size" in before:
        assert f"Restored the replay, with {before['replay_size']:,} steps" in capsys.readouterr().out
    assert load(RUN)["learner"]["optimizer"]["steps"] == after["updates"]
    assert read_lines(RUN)[0] == read_lines(RELEASED / name)[0]


def test_flags_beside_a_runs_config_still_change_what_follows_from_them():
    train(algo="ppo", train_for_steps=None, stop_at_score=0.01)
    changed = asyncrl.run(RUN / "config.json", algo="impala", kl_target=0.02, num_envs_per_worker=8)
    config = load(changed.run_dir)["config"]
    assert (config["async_rl"], config["with_vtrace"], config["use_kl_loss"], config["num_envs"]) == (1, 1, 1, 8)


def test_a_new_learning_rate_replaces_a_presets_schedule_on_resuming():
    train(env="Pendulum-v1", preset="reference", num_epochs=1, train_for_steps=32)
    assert resume(learning_rate=1e-5, train_for_steps=64).summary["learning_rate"] == 1e-5


def test_a_best_checkpoint_newer_than_the_latest_is_kept_after_a_kill():
    train()
    best = load(RUN)
    best["progress"]["best"] = [100, 5.0]
    torch.save(best, RUN / "checkpoints/best.pt")
    resume(train_for_steps=640)
    assert torch.load(RUN / "checkpoints/best.pt", weights_only=True)["progress"]["steps"] == 320
