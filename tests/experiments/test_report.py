"""Grouping, the statistics and the three kinds of file."""

import base64
import csv
import itertools
import json
import re
import statistics
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import pytest
from helpers import ROOT, in_process

from asyncrl.config.resume import RECORD_KEYS
from asyncrl.core import log
from asyncrl.experiments.reports import atari
from asyncrl.experiments.reports.groups import make_groups
from asyncrl.experiments.reports.reading import read_runs
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.metrics import read_metrics

RECORD = json.loads((ROOT / "tests/released/v1_appo_gru/config.json").read_text())
COUNT = itertools.count()


def write_run(scores=(0, 1), chosen=None, **given):
    folder = Path(f"runs/{(number := next(COUNT)):03d}")
    folder.mkdir(parents=True)
    given = {"env": "CartPole-v1", "seed": number} | given
    record = RECORD | (chosen or {})
    auto = [name for name in record if name not in given and name not in RECORD_KEYS]
    (folder / "config.json").write_text(json.dumps(record | given | {"auto": auto}))
    lines = [
        {"steps": i, "frames": 100 * i, "seconds": i, "score_mean": x, "progress": 1} for i, x in enumerate(scores)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"steps": 9, "sec')
    return folder


def groups():
    with log.captured() as warnings:
        runs = read_runs([Path("runs")])
    assert not warnings
    return make_groups(runs)


def table(*arguments):
    assert in_process("report", "runs", "--out", "table.csv", *arguments) == 0
    with Path("table.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_runs_are_grouped_by_variant_or_by_what_was_given_differently():
    for rate, workers in itertools.product((1e-4, 1e-3), (1, 2)):
        write_run(learning_rate=rate, chosen={"num_workers": workers})
    for size in (8, 8, 16):
        write_run(variant="small", rnn_size=size)
    write_run(variant="plain", gamma=0.1)
    expected = {"learning_rate=0.0001": 2, "learning_rate=0.001": 2, "small, rnn_size=8": 2, "small, rnn_size=16": 1}
    assert {group.label: len(group.runs) for group in groups()} == expected | {"plain": 1}


def labels():
    return [(group.env_name, group.label, len(group.runs)) for group in groups()]


def test_default_runs_of_different_releases_are_not_seeds_of_one_experiment():
    for version, rate in ((1, 5e-4), (1, 5e-4), (2, 2e-3)):
        write_run(env="a", chosen={"format_version": version, "learning_rate": rate})
    write_run(env="b", chosen={"format_version": 2})
    assert labels() == [("a", "format_version=1", 2), ("a", "format_version=2", 1), ("b", "appo", 1)]


def test_a_label_has_only_what_differs_within_its_env():
    for rate in (1e-4, 1e-3):
        write_run(env="a", learning_rate=rate, gamma=0.5, algo="ppo")
    for size in (5, 9):
        write_run(env="b", learning_rate=1e-4, env_kwargs={"size": size, "walls": True})
    write_run(env="c", gamma=0.9)
    assert labels() == [
        *[("a", "learning_rate=0.0001", 1), ("a", "learning_rate=0.001", 1)],
        *[("b", "env_kwargs.size=5", 1), ("b", "env_kwargs.size=9", 1), ("c", "appo", 1)],
    ]


def test_an_automatic_value_is_not_in_a_label_and_splits_no_group():
    write_run(num_envs=8, chosen={"batch_size": 128})
    write_run(batch_size=512, chosen={"num_envs": 16})
    write_run(chosen={"num_envs": 16, "batch_size": 512})  # the same values as the one before
    for size in (1024, 2048):
        write_run(chosen={"num_envs": 32, "batch_size": size})
    expected = {"num_envs=8": 1, "batch_size=512": 2, "default num_envs and batch_size": 2}
    assert {label: runs for _, label, runs in labels()} == expected


def test_atari_aggregates_join_the_same_settings_though_the_labels_differ():
    for game, rate in (("pong", 1e-4), ("pong", 1e-3), ("qbert", 1e-3)):
        write_run(env=f"atari_{game}", learning_rate=rate)
    rows = table()
    assert [row["group"] for row in rows[:3]] == ["learning_rate=0.0001", "learning_rate=0.001", "appo"]
    assert {row["group"]: row["games"] for row in rows[3:]} == {"learning_rate=0.0001": "1", "learning_rate=0.001": "2"}


def add_metrics(folder, columns):
    lines = read_metrics(folder / "metrics.jsonl")
    lines = [line | {name: values[i] for name, values in columns.items()} for i, line in enumerate(lines)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def drawn_text(*arguments):
    assert in_process("report", "runs", *arguments) == 0
    svg = base64.b64decode(re.search(r"base64,([^\"]+)", Path("report.html").read_text())[1])
    return "".join(ElementTree.fromstring(svg).itertext())


def test_any_metric_is_plotted_and_its_name_stays_text(capsys):
    name = 'custom/<b>"$x_1$'
    for values in ([None, 2, 4], [None, 4, 8]):
        add_metrics(write_run([0, 0, 1]), {name: values})
    write_run([0, 0, 1])
    points = {row["x"]: row["mean"] for row in table("--curves", "--metric", name) if row["axis"] == "frames"}
    assert (points["100"], points["200"], "0" in points) == ("3", "6", False)
    assert f"1 of 3 runs have no {name}" in capsys.readouterr().err
    assert [(row["score"], row[f"final {name}"]) for row in table("--metric", name)] == [("1", "6")]
    assert name in drawn_text("--metric", name) and "<b>" not in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("entorpy", "no metric 'entorpy'. Did you mean entropy?"),
        ("loss", "Did you mean value_loss or policy_loss?"),
        ("zzz", "They have entropy, frames, kl, "),
        ("kl", "kl is null throughout"),
    ],
)
def test_a_metric_that_cannot_be_plotted_gets_one_message(metric, message, capsys):
    add_metrics(write_run(), {"entropy": [1, 1], "value_loss": [1, 1], "policy_loss": [1, 1], "kl": [None, None]})
    assert in_process("report", "runs", "--metric", metric) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not Path("report.html").exists()


@pytest.mark.parametrize(("last_return", "drawn"), [(9, True), (0.9, False)])
def test_the_running_return_leads_up_to_the_score_if_their_units_agree(last_return, drawn):
    columns = {"running_return_mean": [1, 3, None], "return_mean": [None, None, last_return]}
    add_metrics(write_run([None, None, 9]), columns)
    assert ("return so far" in drawn_text()) == drawn
    assert "return so far" in drawn_text("--metric", "return_mean")
    assert {row["mean"] for row in table("--curves")} == {"9"}


def test_a_run_that_a_restart_replaced_is_left_out_unless_it_is_named():
    folder = RunFolder(write_run(experiment="nested/000").rename("runs/000"))
    files = {path: path.read_bytes() for path in folder.path.iterdir()}
    replaced = []
    for _ in range(2):
        replaced.append(folder.move_aside())
        for path, data in files.items():
            path.write_bytes(data)
    write_run(experiment="000_old3").rename("runs/000_old3")

    def read(*roots):
        with log.captured() as warnings:
            return [run.path.name for run in read_runs([Path("runs"), *roots])], warnings

    names, warnings = read()
    assert names == ["000", "000_old3"]
    assert len(warnings) == 2 and "000_old1: --restart_behavior restart" in warnings[0]
    assert read(replaced[0]) == (["000", "000_old3", "000_old1"], warnings[1:])


def test_a_band_is_the_mean_and_range_of_the_runs_that_got_that_far():
    write_run([None, 0, 10, 20, 30, 40])
    write_run([None, 4, 2])
    band = groups()[0].band("frames")
    at = {x: point for x, *point in zip(*band, strict=True)}
    assert (at[100], at[200], at[500], min(at)) == ([2, 0, 4, 2], [6, 2, 10, 2], [40, 40, 40, 1], 100)
    assert [float(row["mean"]) for row in table("--curves") if (row["axis"], row["x"]) == ("seconds", "2")] == [6]


def test_a_group_that_mixes_protocols_or_budgets_is_warned_of(capsys):
    write_run(env="atari_pong", chosen={"atari_sticky_actions": 0.0}, train_for_steps=100)
    write_run(env="ALE/Pong-v5", chosen={"atari_sticky_actions": 0.25}, train_for_steps=200)
    assert in_process("report", "runs") == 0
    for text in (capsys.readouterr().err, Path("report.html").read_text()):
        assert "mixes protocols: atari_sticky_actions is 0 or 0.25" in text
        assert "mixes budgets: train_for_steps is 100 or 200" in text


def test_a_protocol_that_was_given_splits_groups_with_a_warning(capsys):
    for chance in (0.0, 0.25):
        write_run(env="atari_pong", atari_sticky_actions=chance)
    assert [group.label for group in groups()] == ["atari_sticky_actions=0", "atari_sticky_actions=0.25"]
    assert in_process("report", "runs") == 0
    assert "The groups on atari_pong differ in atari_sticky_actions" in capsys.readouterr().err


def test_the_atari_figures_are_those_of_the_literal_formulas():
    scores = {"pong": [-20.7, 14.6, 21], "breakout": [30.5, 1.7, 300], "qbert": [5000, 900, 163.9]}
    for game, seeds in scores.items():
        for score in seeds:
            write_run([score], env=f"atari_{game}", algo="impala")
    *games, whole = table()
    normal = [[atari.normalized(game, x) for x in seeds] for game, seeds in scores.items()]
    assert normal[0][:2] == [0, 1]
    assert float(whole["median"]) == pytest.approx(statistics.median(map(statistics.fmean, normal)))
    assert float(whole["iqm"]) == pytest.approx(statistics.fmean(sorted(itertools.chain(*normal))[2:7]))
    assert [row["published"] for row in games] == ["385", "", "4068"] and whole["published_games"] == "2"
    draws = itertools.product(*(map(statistics.fmean, itertools.product(seeds, repeat=3)) for seeds in normal))
    exact = np.percentile([*map(statistics.median, draws)], [2.5, 97.5])
    assert [float(whole["median_low"]), float(whole["median_high"])] == pytest.approx(exact, abs=0.07)
    assert atari.estimate(atari.iqm, [np.ones(1), np.ones(3)]).interval is None


@pytest.mark.parametrize(
    ("scores", "published"), [((20209, -18.9, 8604, 4830, 5354), 43), ((24152, -12.9, 8644, 4753, 5207), 68)]
)
def test_atari_5_is_the_published_figure_of_rainbow_and_iqn_and_needs_all_five_games(scores, published):
    write_run([21], env="ALE/Pong-v5")
    games = "BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert"
    for game, score in zip(games, scores, strict=True):
        assert table()[-1]["atari5"] == ""
        for spread in (-0.01, 0.01):
            write_run([score * (1 + spread)], env=f"ALE/{game}-v5")
    whole = table()[-1]
    assert round(float(whole["atari5"])) == published
    assert float(whole["atari5_low"]) < float(whole["atari5"]) < float(whole["atari5_high"])
    assert in_process("report", "runs") == 0 and "Atari-5" in Path("report.html").read_text()


def test_names_stay_text_in_every_kind_of_file():
    names = ["<script>alert(1)</script>", '=HYPERLINK("x")', "_$\\frac$ 日本語", 'a,"b"\nc']
    for name in names:
        write_run(variant=name, env='"><img src=x onerror=alert(1)>')
    assert [row["group"] for row in table()] == [names[0], f"'{names[1]}", *names[2:]]
    assert (
        in_process("report", "runs", "runs", "--out", "deep/page.html")
        == in_process("report", "runs", "--out", "x.png")
        == 0
    )
    page, parser, tags, words = Path("deep/page.html").read_text(), HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), words.append
    parser.feed(page)
    assert set(names) <= set(words) and "script" not in dict(tags)
    assert [dict(attributes)["src"][:5] for tag, attributes in tags if tag == "img"] == ["data:"]
    drawn = "".join(ElementTree.fromstring(base64.b64decode(re.search(r"base64,([^\"]+)", page)[1])).itertext())
    assert all(f"{name} (1 run)" in drawn for name in names[:3])
    assert matplotlib.image.imread("x.png").std() > 0.05


def test_released_runs_are_reported_and_damaged_or_empty_ones_are_named(capsys):
    write_run([None, None])
    (write_run() / "config.json").write_text("{")
    (write_run() / "metrics.jsonl").write_text("")
    assert in_process("report", "runs", ROOT / "tests/released") == 0
    output = capsys.readouterr()
    assert output.err.count("Left out") == 2 and f"{len(list(ROOT.glob('tests/released/v*'))) + 1} runs" in output.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name runs"),
        ("nowhere", "no folder"),
        (".", "no run in"),
        (". --out x.pdf", "must end in"),
        (". --curves", "for a .csv"),
    ],
)
def test_bad_input_gets_one_message(line, message, capsys):
    assert in_process("report", *line.split()) == 2
    assert message in capsys.readouterr().err and not list(Path().iterdir())
