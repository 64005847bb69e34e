"""`push` and `hf://`, against a stand-in for the Hub on loopback."""

import csv
import importlib
import io
import json
import os
import pickle
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import QUICK, ROOT, flags, in_process, load, read_json, read_video
from hub_server import TOKEN, Hub, Repository
from huggingface_hub import ModelCard, constants

import asyncrl
from asyncrl.config.plain_values import decode, encode
from asyncrl.evaluation.saved_env import saved_env_spec, saved_kwargs
from asyncrl.experiments.push.privacy import public_record
from asyncrl.runs.hub import REMOVED, local_path

ECHO = f"{ROOT}/tests/user_games.py:Echo"
BRIEFLY = ("--episodes=2", "--video=False")
OWN_ENV = """
from asyncrl.envs.toys import DiscreteToy
def make(level_file, api_key, size):
    return DiscreteToy()
"""


@pytest.fixture
def hub(tmp_path):
    server = Hub()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            patch.delenv(name)
        environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": TOKEN}
        for name, value in (environment | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}).items():
            patch.setenv(name, value)
        importlib.reload(constants)
        yield server
    importlib.reload(constants)
    server.close()


def train(**settings):
    return asyncrl.run(**QUICK | {"env": "toy_discrete", "train_for_steps": 128} | settings).run_dir


def push(run, *arguments, repo="ada/agent"):
    return in_process("push", run, "--repo", repo, *arguments)


def test_a_pushed_run_has_a_card_and_a_video_and_plays_as_the_original_does(hub, capsys):
    run = train(env="CartPole-v1", train_for_steps=256)
    assert push(run, "--episodes=5") == 0
    assert f"{hub.url}/ada/agent, which is private" in capsys.readouterr().out
    repo, local = hub.repos["ada/agent"], asyncrl.evaluate_run(run, episodes=5)
    assert repo.private and len(repo.commits) == 2
    assert repo.files.keys() == {
        *(".gitattributes", "README.md", "replay.mp4", "config.json", "summary.json", "metrics.jsonl"),
        "checkpoints/best.pt",
    }
    card = ModelCard(repo.files["README.md"].decode())
    [result] = card.data.eval_results
    assert (result.dataset_name, result.metric_type) == ("CartPole-v1", "mean_reward")
    assert result.metric_value == f"{local['mean']:.2f} +/- {local['stdev']:.2f}"
    assert (card.data.library_name, card.data.pipeline_tag) == ("asyncrl", "reinforcement-learning")
    Path("video.mp4").write_bytes(repo.files["replay.mp4"])
    assert len(read_video("video.mp4")[0]) > 5
    assert asyncrl.evaluate_run("hf://ada/agent", episodes=5)["scores"] == local["scores"]


def test_every_reader_of_a_run_takes_an_address(hub):
    run, address = train(env="CartPole-v1", train_for_steps=256), "hf://ada/agent"
    assert push(run, *BRIEFLY) == 0
    obs, _ = asyncrl.make_env(address).reset(seed=0)
    assert asyncrl.load_policy(Path(address), "best").value(obs) == asyncrl.load_policy(run).value(obs)
    assert in_process("enjoy", address, "--save_video") == 0 and read_video("replay.mp4")[0]
    assert in_process("report", address, "--out", "scores.csv") == 0
    row = next(csv.DictReader(Path("scores.csv").read_text().splitlines()))
    assert float(row["score"]) == pytest.approx(read_json(run / "summary.json")["score_mean"], rel=1e-3)
    settings = {"env": "CartPole-v1", "train_for_steps": 64, "learning_rate": 1e-12}
    student = load(train(**settings, init_from=address, teacher=address))["model"]
    weights = {name: x for name, x in load(run)["model"].items() if ".encoder." in name}
    assert weights and all(torch.allclose(student[name], x, atol=1e-6) for name, x in weights.items())
    assert push(address, *BRIEFLY, repo="ada/copy") == 0
    assert asyncrl.load_policy("hf://ada/copy").value(obs) == asyncrl.load_policy(run).value(obs)


@pytest.mark.full
def test_a_run_on_the_hub_exports(hub):
    assert push(train(), *BRIEFLY) == 0
    assert in_process("export", "hf://ada/agent") == 0 and Path("policy.onnx").stat().st_size


def test_no_path_credential_or_log_is_uploaded(hub, tmp_path, capsys):
    Path("my_env.py").write_text(OWN_ENV)
    kwargs = {"level_file": str(tmp_path / "level.txt"), "api_key": "open sesame", "size": 3}
    env = {"env": f"{tmp_path}/my_env.py:make", "env_kwargs": kwargs}
    first = train(**env)
    run = train(**env, init_from=str(first), teacher=str(first), train_dir=str(tmp_path), experiment="my_project")
    (run / "notes.txt").write_text("my_project")
    assert push(run, "--episodes=2") == 2 and "--env" in capsys.readouterr().err and not hub.repos
    assert push(run, "--episodes=2", "--env", env["env"]) == 0
    output, files = capsys.readouterr().out, hub.repos["ada/agent"].files
    assert "Left out env_kwargs.level_file and env_kwargs.api_key" in output and "without a video" in output
    archive = zipfile.ZipFile(io.BytesIO(files["checkpoints/best.pt"]))
    everything = b"".join([*files.values(), *map(archive.read, archive.namelist())])
    for private in (tmp_path.name, "/tmp", "sesame", "my_project", TOKEN, "Run folder", str(ROOT)):
        assert private.encode() not in everything

    [line] = re.findall(r"asyncrl evaluate (.*)", files["README.md"].decode())
    assert line == "hf://ada/agent --env my_env.py:make"
    assert in_process("evaluate", *shlex.split(line)) == 2 and "level_file was left out" in capsys.readouterr().err
    assert in_process("evaluate", *shlex.split(line), *flags(eval_env_kwargs=kwargs, episodes=1)) == 0


@pytest.mark.parametrize(
    "value",
    [
        *("/home/ada/x", "~/x", "~ada/x", "./x", "../x", "--map=/srv/x", "/.cache/x", "levels/one.txt", "C:\\Users\\a"),
        *("postgres://ada:pw@db/x", TOKEN, "0123456789abcdef" * 2, "$HOME/x", "acme/prices.7z", "clients/acme/prices"),
        *("ada:pw@db", "sim.corp.internal:5555", "--password hunter2", "token=abc", "secret: abc"),
    ],
)
def test_a_private_value_is_removed_wherever_it_is(value):
    kwargs = {"a": ({"b": [value]}, 1), "by_file": {value: 1, 2: 3}}
    record = {"env": "x", "auto": [], "algo_kwargs": encode(kwargs), "plugin": "/a/b c/p.py", "wandb_user": "ada"}
    public, removed = public_record(record | {"env_wrappers": ["/a/w.py:W", {"/a/w.py:V": {"to": value}}]})
    assert decode(public["algo_kwargs"]) == {"a": ({"b": [REMOVED]}, 1), "by_file": {2: 3, REMOVED: REMOVED}}
    assert public["env_wrappers"] == ["w.py:W", {"w.py:V": {"to": REMOVED}}]
    assert (public["plugin"], public["wandb_user"]) == ("p.py", None)
    assert removed == ["env_wrappers.to", "algo_kwargs.a.b", "algo_kwargs.by_file"]


def test_a_value_with_a_private_name_is_removed_unless_it_is_kept():
    kwargs = {"pwd": "a", "password": 483920, "aws_key": "A", "data_dir": "a", "auth": {"as": ["a"]}, "map_file": "a"}
    public, _ = public_record({"env": "x", "auto": [], "env_kwargs": kwargs}, keep=["env_kwargs.map_file"])
    assert public["env_kwargs"] == dict.fromkeys(kwargs, REMOVED) | {"auth": {"as": [REMOVED]}, "map_file": "a"}


def test_ordinary_values_are_kept():
    kwargs = {"game": "ALE/Pong-v5", "desc": ["SFFF" * 10], "num_tokens": 5, "obs_key": "x", "unit": "m/s", "a": (1, 2)}
    kwargs |= {"tokenizer": "bpe", "profile": "easy", "use_password": False, "version": "gym/v1.2"}
    record = {"env": "envpool:Pong-v5", "auto": [], "env_kwargs": encode(kwargs), "run_id": None}
    assert public_record(record) == (record, [])


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_a_strangers_repository_runs_no_code(hub, capsys):
    assert push(train(), *BRIEFLY, "--public") == 0
    repo = hub.repos["ada/agent"]
    checkpoint = torch.load(io.BytesIO(repo.files["checkpoints/best.pt"]))
    Path("evil.py").write_text("open('ran', 'w')")
    checkpoint["config"] |= {"env": "evil.py:make", "plugin": "evil.py", "task_source": "code"}
    torch.save(checkpoint, naming_code := io.BytesIO())
    for data, message in ((naming_code.getvalue(), "custom code"), (pickle.dumps(RunsCode(), 2), "not a checkpoint")):
        repo.commit(repo.files | {"checkpoints/best.pt": data, "evil.py": b"open('ran', 'w')"})
        assert in_process("evaluate", "hf://ada/agent") == 2 and message in capsys.readouterr().err
    assert not repo.private and not Path("ran").exists() and "evil.py" not in hub.downloaded


def test_a_saved_run_cannot_open_the_ports_of_a_duel():
    asked = {"open_ports": True, "bots": 1}
    record = {"env": "doom_duel", "task_source": "doom", "auto": [], "env_kwargs": asked, "eval_env_kwargs": asked}
    assert saved_env_spec(record, None, saved_kwargs(record, "eval_env_kwargs")).kwargs == {"bots": 1}
    assert saved_env_spec(record, None, {"open_ports": True}).kwargs == asked


def test_a_second_push_replaces_the_run_and_the_first_stays_under_its_revision(hub, capsys):
    roles = {"env": ECHO, "env_kwargs": {"signs": [3, 5]}, "policy_mapping": {"caller_0": 0, "caller_1": 1}}
    run = train(**roles)
    assert push(run, *BRIEFLY, "--env", ECHO, "--policy=1") == 0
    repo = hub.repos["ada/agent"]
    first, expected = repo.head, asyncrl.evaluate_run(run, env=ECHO, policy=1, episodes=4)["scores"]
    repo.commit(repo.files | {"LICENSE": b"mine"})
    assert push(train(), *BRIEFLY, "--public") == 0 and "--public is for a new" in capsys.readouterr().out
    assert repo.private and "LICENSE" in repo.files and not [name for name in repo.files if "policies" in name]
    assert asyncrl.evaluate_run("hf://ada/agent", episodes=1)["env"] == "toy_discrete"
    assert asyncrl.evaluate_run(f"hf://ada/agent@{first}", env=ECHO, episodes=4)["scores"] == expected


def test_a_policy_on_the_hub_is_an_opponent(hub):
    run = train(env=ECHO)
    assert push(run, *BRIEFLY, "--env", ECHO) == 0
    played = [asyncrl.evaluate_run(run, env=ECHO, opponent=x, episodes=4) for x in ("hf://ada/agent", str(run))]
    assert played[0]["scores"] == played[1]["scores"]
    again = train(env=ECHO, eval_opponent="hf://ada/agent", eval_every_steps=64, eval_episodes=2)
    assert read_json(again / "config.json")["eval_opponent"] == str(local_path("hf://ada/agent"))
    assert (again / "scores.csv").exists()
    assert push(train(env=ECHO, eval_opponent="random", eval_every_steps=64), *BRIEFLY, "--env", ECHO) == 0
    assert b"against random play" in hub.repos["ada/agent"].files["README.md"]


def test_a_run_of_the_first_format_is_pushed(hub):
    run = shutil.copytree(ROOT / "tests/released/v1_appo_gru", "old")
    assert push(run, *BRIEFLY) == 0
    played = [asyncrl.evaluate_run(x, episodes=4)["scores"] for x in (run, "hf://ada/agent")]
    assert played[0] == played[1] and json.loads(hub.repos["ada/agent"].files["config.json"])["algo"] == "appo"


def test_each_mistake_gets_one_message_and_creates_nothing(hub, monkeypatch, capsys):
    run = train()
    hub.repos["ada/bert"] = other = Repository(private=False)
    other.commit({"config.json": b"{}", "checkpoints/best.pt": b""})

    def fails(message, *line):
        capsys.readouterr()
        assert in_process(*line) == 2
        [text] = capsys.readouterr().err.splitlines()
        assert message in text

    fails("as in --repo USER/NAME", "push", run)
    fails("Write --repo USER/NAME", "push", run, "--repo=agent")
    fails("There is no run at", "push", "nowhere", "--repo=ada/agent")
    fails("something other than an asyncrl run", "push", run, "--repo=ada/bert")
    fails("Write hf://USER/NAME", "evaluate", "hf://ada/../agent")
    fails("no repository ada/agent", "evaluate", "hf://ada/agent")
    fails("no repository ada/agent", "train", "--env=toy_discrete", "--init_from=hf://ada/agent")
    fails("is not an asyncrl run", "evaluate", f"hf://ada/bert@{'0' * 40}")
    fails("is not a checkpoint", "evaluate", "hf://ada/bert")
    fails("no such revision", "evaluate", "hf://ada/bert@v2")
    with monkeypatch.context() as patch:
        patch.delenv("HF_TOKEN")
        fails("hf auth login", "push", run, "--repo=ada/agent", *BRIEFLY)
    assert list(hub.repos) == ["ada/bert"] and len(other.commits) == 2
    hub.close()
    fails(f"Cannot reach the Hub at {hub.url}", "push", run, "--repo=ada/agent")
    fails(f"Cannot reach the Hub at {hub.url}", "evaluate", "hf://ada/agent")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "huggingface_hub", None)
        fails("extra `hub`", "push", run, "--repo=ada/agent")
        fails("extra `hub`", "enjoy", "hf://ada/agent")


def test_without_the_hub_the_last_download_is_used_with_a_warning(hub, capsys):
    assert push(train(), *BRIEFLY) == 0
    online = local_path("hf://ada/agent")
    hub.close()
    assert local_path("hf://ada/agent") == online and "downloaded before" in capsys.readouterr().err
