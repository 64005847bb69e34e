"""Every file in examples/, briefly."""

import base64
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
from helpers import ROOT, in_process, on_loopback_alone, read_json, read_video
from nbclient import NotebookClient

import asyncrl
from asyncrl.experiments.sweeps.grid import read_sweep

EXAMPLES = ROOT / "examples"
SCRIPTS = {
    "own_env.py": r"Reached the goal in 20 of 20 episodes",
    "own_encoder.py": r"It scores 10 of 10",
    "own_algorithm.py": r"It scores 1.0 of 1",
    "own_extension.py": r"energy to within 0.0\d",
    "cloning.py": r"Cloned, it scores (1[5-9]|[2-5]\d)\d. Fine-tuned, it scores (4[5-9]\d|500)",
    "own_learner.py": r"It scores (0.9|1.0) of 1",
    "callbacks.py": r"It passed 3 levels",
    "warm_start.py": r"new rule last (\d{3}|[5-9]\d) steps",
}
SETTINGS_FILES = ["pendulum.yaml", "appo_pong.yaml", "appo_halfcheetah.yaml"]
SWEEPS = {"learning_rates.yaml": 4, "rllib.yaml": 2, "r2d2_ablation.yaml": 18, "atari_table.yaml": 40}


def test_every_example_is_tested():
    tested = {*SCRIPTS, *SETTINGS_FILES, *SWEEPS, "with_wandb.yaml", "play_onnx.py", "search.yaml", "notebook.ipynb"}
    tested |= {"light_cycles.py", "slurm.sh", "tensor_env.py"}  # with the multi-agent, rank and tensor env tests
    assert {path.name for path in EXAMPLES.rglob("*.*") if "__pycache__" not in path.parts} == tested


@pytest.mark.full
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_learns(name):
    assert re.search(SCRIPTS[name], subprocess.check_output([sys.executable, EXAMPLES / name], text=True, timeout=300))


@pytest.mark.parametrize("name", SETTINGS_FILES)
def test_a_settings_file_trains(name):
    small = {"serial_mode": True, "num_envs": 2, "rollout": 8, "batch_size": 16, "learner_threads": 1}
    assert asyncrl.run(EXAMPLES / name, **small, train_for_steps=64).summary["updates"]


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_has_its_trials(name):
    assert len(read_sweep(EXAMPLES / "sweeps" / name, {}).trials) == SWEEPS[name]


@pytest.mark.full
@pytest.mark.parametrize("name", SWEEPS)
def test_each_variant_of_a_sweep_trains(name):
    for trial in {
        trial.settings.get("variant"): trial for trial in read_sweep(EXAMPLES / "sweeps" / name, {}).trials
    }.values():
        algo = trial.settings.get("algo")
        small = {"serial_mode": True, "num_workers": 1, "num_envs": 2, "learner_threads": 1, "train_for_steps": 640}
        small |= (
            {"replay_start": 400, "replay_capacity": 5000, "replay_ratio": 8} if algo in ("dqn", "apex", "r2d2") else {}
        )
        assert asyncrl.run(**trial.settings | small).summary["updates"], trial.name


def test_the_search_is_valid(capsys):
    assert in_process("sweep", EXAMPLES / "sweeps/search.yaml", "--env=CartPole-v1", "--dry_run") == 0
    assert "A search of 20 trials" in capsys.readouterr().out


def test_the_notebook_shows_its_progress_its_curve_and_a_video(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": str(tmp_path)}}).execute()
    shown = [
        [output.data["text/html"] for output in cell.outputs if "text/html" in output.get("data", ())]
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]
    [live], [result], [], [video] = shown
    assert '<progress value="1.000">' in live and " frames and " in result
    for html in (live, result):
        plot = ElementTree.fromstring(embedded(html))
        heights = [float(point.split(",")[1]) for point in plot.find("{*}polyline").get("points").split()]
        assert heights[-1] < heights[0]  # the score rose
    Path("video.mp4").write_bytes(embedded(video))
    assert video.startswith("<video") and len(read_video("video.mp4")[0]) > 50


def embedded(html):
    return base64.b64decode(re.search(r'base64,([^"]*)', html)[1])


@pytest.mark.full
def test_an_exported_policy_plays_in_onnx_runtime(monkeypatch, capsys):
    settings = {"serial_mode": True, "num_envs": 4, "seed": 0, "use_rnn": True, "use_prev_action_reward": True}
    run = asyncrl.run(env="CartPole-v1", train_for_steps=200, **settings).run_dir
    assert in_process("export", run, "--out", "pole.onnx") == 0
    monkeypatch.setattr(sys, "argv", ["play_onnx.py", "pole.onnx"])
    runpy.run_path(str(EXAMPLES / "play_onnx.py"), run_name="__main__")
    assert re.search(r"It scores \d+\.$", capsys.readouterr().out)


@pytest.mark.full
def test_wandb_gets_the_settings_and_the_metrics_offline():
    home = {f"WANDB_{name}_DIR": str(Path("home").absolute()) for name in ("CACHE", "CONFIG", "DATA")}
    line = f"-m asyncrl.train --config {EXAMPLES}/with_wandb.yaml --train_for_steps 3K --serial_mode --experiment run"
    environment = os.environ | home | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    done = subprocess.run(
        [*on_loopback_alone(), sys.executable, *line.split()], env=environment, capture_output=True, timeout=240
    )
    assert done.returncode == 0 and b"Biases failed" not in done.stderr, done.stderr
    [log] = Path("train_dir/run/wandb").glob("offline-run-*/*.wandb")
    score = read_json("train_dir/run/summary.json")["score_mean"]
    assert all(word.encode() in log.read_bytes() for word in ("cartpole", "gae_lambda", "score_mean", repr(score)))
