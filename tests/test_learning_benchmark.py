"""The learning benchmark: its sweeps, pass thresholds and generated page, and an end-to-end run of a tiny sweep."""

import csv
import importlib.util
import math
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from helpers import ROOT

from asyncrl.config.settings import LIMITS
from asyncrl.experiments.sweeps.grid import read_sweep

with mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
    PAGE = runpy.run_path(str(ROOT / "benchmarks/learning_page.py"))
SUITE = PAGE["suite_table"]
ATARI_5_ENVS = [f"ALE/{game}-v5" for game in ("Qbert", "Phoenix", "NameThisGame", "DoubleDunk", "BattleZone")]


@pytest.mark.parametrize("name", PAGE["TARGETS"])
def test_a_sweep_has_its_targets_groups_and_default_settings(name):
    trials, target = [x.settings for x in read_sweep(PAGE["SWEEPS"] / f"{name}.yaml", {}).trials], PAGE["TARGETS"][name]
    compared = (*target.against_ppo, "ppo") if target.against_ppo else (target.lead or ())[:2]
    games = () if target.atari_5 is None else ATARI_5_ENVS
    assert {trial.get("variant", trial["env"]) for trial in trials} == {*target.scores, *compared, *games}
    named = {
        "impala_lstm": {"use_rnn", "rnn_type"},
        "rainbow": {"preset"} if name == "data_efficient" else set(),
        "clipped": {"appo_form"},
        "feed_forward": {"use_rnn"},
    }
    if name in ("doom_battle_15", "doom_battle_60", "forms_doom_battle"):
        assert "without guidance" in target.title and not any(trial.pop("reward_info") for trial in trials)
    for trial in trials:
        assert trial.keys() <= {"algo", "env", "seed", "variant", *LIMITS, *named.get(trial.get("variant"), ())}
        assert target.minutes == math.inf or trial["train_for_seconds"] < 60 * target.minutes


@pytest.mark.parametrize(
    ("scores", "minutes", "met"), [((16, 18), (14, 15), True), ((15, 18), (14, 15), False), ((30, 30), (9, 16), False)]
)
def test_a_target_needs_the_mean_score_and_every_run_in_time(scores, minutes, met):
    runs = [{"group": "doom_battle", "score": x, "minutes": y} for x, y in zip(scores, minutes, strict=True)]
    [(text, hit)] = PAGE["verdicts"]("doom_battle_15", runs)
    assert hit == met == ("missed" not in text)


@pytest.mark.parametrize(
    ("name", "scores", "minutes", "met"),
    [
        ("pong_flicker", {"lstm": -15, "feed_forward": -20}, 45, True),
        ("pong_flicker", {"lstm": -16, "feed_forward": -20}, 45, False),
        ("pong_flicker", {"lstm": 0, "feed_forward": -20}, 46, False),
        ("data_efficient", {"rainbow": 200, "dqn": 199}, 500, True),
        ("data_efficient", {"rainbow": 200, "dqn": 200}, 5, False),
        ("data_efficient", {"rainbow": 148, "dqn": 100}, 5, False),
    ],
)
def test_a_comparison_needs_its_lead(name, scores, minutes, met):
    runs = [{"group": group, "score": score, "minutes": minutes} for group, score in scores.items()]
    assert all(hit for _, hit in PAGE["verdicts"](name, runs)) == met


@pytest.mark.parametrize(("score", "minutes", "met"), [(19, 5, True), (17, 5, False), (30, 6, False)])
def test_appo_needs_ppos_score_in_half_its_time(score, minutes, met):
    appo = [{"group": form, "score": score, "minutes": minutes} for form in ("impact", "clipped")]
    verdicts = PAGE["verdicts"]("forms_doom_battle", [*appo, {"group": "ppo", "score": 20, "minutes": 10}])
    assert [hit for _, hit in verdicts] == [met, met]


@pytest.mark.parametrize(
    ("scores", "published", "met"),
    [((5354, 4830, 8604, -18.9, 20209), 43, False), ((5207, 4753, 8644, -12.9, 24152), 68, True)],
    ids=["dopamine_rainbow", "dopamine_iqn"],
)
def test_atari_5_is_the_published_figure_for_the_published_scores(scores, published, met):
    runs = [{"group": env, "score": score, "minutes": 20} for env, score in zip(ATARI_5_ENVS, scores, strict=True)]
    [(text, hit)], [line] = PAGE["verdicts"]("btr_atari5", runs), PAGE["_summary"]("btr_atari5", runs)
    assert hit == met
    assert [round(float(re.search(r"\d+\.\d", x)[0])) for x in (text, line)] == [published] * 2


def test_the_results_page_is_current():
    assert PAGE["page"]() == PAGE["PAGE"].read_text(), "run `python benchmarks/learning_page.py`"


def test_the_results_page_shows_no_thresholds_or_verdicts():
    assert not re.search(r"\b(targets?|thresholds?|met|missed)\b", PAGE["page"](), re.IGNORECASE)


def test_the_summary_gives_means_over_seeds_and_ratios_to_ppo():
    results = [("impact", 10, 4), ("impact", 20, 5), ("clipped", 30, 8), ("ppo", 20, 10)]
    runs = [{"group": group, "score": score, "minutes": minutes} for group, score, minutes in results]
    mean, impact, clipped = PAGE["_summary"]("forms_doom_battle", runs)
    assert "impact: mean score 15.0 over 2 seeds" in mean
    assert "impact reaches 75% of PPO's score at 2.00 times" in impact
    assert "clipped reaches 150% of PPO's score at 1.25 times" in clipped


def test_each_section_names_its_software_when_the_sweeps_differ(monkeypatch):
    def read_runs(name):
        return [run | {"versions": f"version of {name}"} for run in PAGE["read_runs"](name)]

    monkeypatch.setitem(PAGE["page"].__globals__, "read_runs", read_runs)
    page = PAGE["page"]()
    for name in PAGE["TARGETS"]:
        assert f"learning.py {name}`\n\nSoftware: version of {name}." in page


@pytest.mark.parametrize(
    ("ours", "peer", "random", "level"),
    [(-245, -200, -1200, True), (-255, -200, -1200, False), (96, 100, 0, True), (-200, -200, -200, True)],
)
def test_level_is_within_a_twentieth_of_the_way_from_random_play_to_the_peer(ours, peer, random, level):
    assert SUITE.is_level_or_ahead(ours, peer, random) == level


def test_the_suite_compares_means_over_seeds_where_all_three_have_played():
    played = [
        ("random", 0, 20, 0),
        *(("asyncrl", 50_000, score, 2) for score in (500, 300)),
        ("stable-baselines3", 50_000, 500, 10),
        ("asyncrl", 250_000, 490, 4),
        ("stable-baselines3", 250_000, 500, 50),
    ]
    rows = [dict(zip(("player", "steps", "score", "seconds"), x, strict=True), env="CartPole-v1") for x in played]
    rows.append(rows[1] | {"env": "Taxi-v4"})
    assert SUITE.share_level_and_time_ratio(rows) == (0.5, 0.1)
    assert "| `CartPole-v1` | 20.0 | 50,000 | 400 (2) | 2 | 500 (1) | 10 |" in SUITE.table(rows)
    assert sum(task.held_out for task in SUITE.TASKS) * 3 == len(SUITE.TASKS)


@pytest.mark.full
def test_the_suite_measures_only_what_is_missing():
    for module in ("Box2D", "dm_control", "minatar", "popgym", "shimmy"):
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    Path("docs/results").mkdir(parents=True)
    command = "benchmarks/suite.py --tasks CartPole-v1 --players random asyncrl --seeds 101 --first_budget"
    first, second = (subprocess.run([sys.executable, *command.split()], capture_output=True, text=True) for _ in "ab")
    assert (len(first.stdout.splitlines()), second.stdout, second.returncode) == (2, "", 1), first.stderr
    ours, random = SUITE.read_scores(Path("docs/results/suite.csv"))
    assert float(random["score"]) < 40 and float(ours["score"]) > 300
    assert f"| 50,000 | {float(ours['score']):.0f} (1) |" in Path("docs/results.md").read_text()


@pytest.mark.full
def test_it_trains_scores_and_publishes_and_a_second_call_changes_nothing():
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    settings = "env: toy_discrete\nserial_mode: true\ntrain_for_steps: 2000\nseeds: 2\nvariants: {atari_pong: {}}\n"
    Path("benchmarks/sweeps/pong.yaml").write_text(settings)
    pages, began = [], time.monotonic()
    for _ in range(2):
        done = subprocess.run([sys.executable, "benchmarks/learning.py", "pong"], capture_output=True, text=True)
        assert done.returncode == 1 and "missed" in done.stdout, done.stderr
        pages.append(Path("docs/results.md").read_text())
    runs = list(csv.DictReader(Path("docs/results/pong.csv").read_text().splitlines()))
    assert [(run["seed"], run["episodes"]) for run in runs] == [("0", "30"), ("1", "30")]
    assert all(0 < 60 * float(run["minutes"]) < (time.monotonic() - began) / 2 for run in runs)
    assert pages[0] == pages[1] and "## APPO on Pong" in pages[0] and "- APPO on MuJoCo" in pages[0]
    assert "missed" not in pages[0]
    assert Path("docs/results/pong.png").exists() and Path("docs/results/pong_curves.csv").exists()
