"""The live panel and the HTML of a notebook."""

import io
import re
from pathlib import Path

import pytest
from helpers import QUICK
from rich.console import Console

import asyncrl
from asyncrl.runner.monitoring.display import number
from asyncrl.runner.monitoring.panel import LiveDisplay

LONG_RUN = {"fps": 1_234_567.0, "frames": 12_345_678_901, "steps": 3_086_419_725, "episodes": 12_345_678}
LONG_RUN |= {"updates": 1_234_567, "seconds": 360_000.0, "learning_rate": 1.23e-05, "memory_mib": 123_456.0}
LONG_RUN |= {"score_mean": -12_345.0, "value_loss": -1.23e-05, "busy_env": 1.0, "busy_learner": 1.0}


@pytest.mark.parametrize("settings", [{}, {"algo": "dqn"}, {"algo": "sac", "env": "toy_continuous"}])
def test_the_panel_cuts_and_wraps_nothing_from_60_columns_up(settings):
    values = asyncrl.run(**QUICK | {"env": "toy_discrete"} | settings, train_for_steps=64).summary | LONG_RUN
    for width in range(60, 100):
        display = LiveDisplay("a title", console := Console(file=io.StringIO(), width=width, record=True))
        for step in range(50):
            display._history.add(values | {"score_mean": step, "progress": step / 100, "seconds": step * 7200.0})
        for shown in (values, values | {"running_return_mean": -12_345.0, "progress": None}):
            console.print(display._panel(shown))
            lines = (text := console.export_text()).splitlines()
            assert "…" not in text and max(map(len, lines)) == min(width, 90) and len(lines) in (12, 15), text
            assert all(number(LONG_RUN[key]) in text for key in ("fps", "frames", "memory_mib", "score_mean")), text
            assert re.search(r"busy.*env.*100%.*inference.*%.*learner.*100%", lines[-2]), text


def test_a_result_shows_its_folder_as_text_with_or_without_a_score():
    result = asyncrl.run(**QUICK, env="toy_discrete", experiment="<i>&", train_for_steps=64)
    assert "&lt;i&gt;&amp;" in result._repr_html_() and "<img" in result._repr_html_()
    assert "<img" in asyncrl.run(experiment="<i>&")._repr_html_()  # it has already finished
    html = asyncrl.run(**QUICK, env="MountainCar-v0", train_for_steps=64)._repr_html_()
    assert "score - after" in html and "<img" not in html


def test_a_recording_is_kept_only_where_it_is_asked_for():
    run = asyncrl.run(**QUICK, env="CartPole-v1", train_for_steps=64).run_dir
    recording = asyncrl.record_video(run, episodes=2, seed=3)
    assert recording.scores == asyncrl.evaluate_run(run, episodes=2, seed=3, num_envs=1)["scores"]
    assert recording.path is None and list(Path().iterdir()) == [Path("train_dir")]
    kept = asyncrl.record_video(run, "pole.gif", max_episode_steps=5)
    assert kept.data == Path("pole.gif").read_bytes() and kept._repr_html_().startswith("<img")
