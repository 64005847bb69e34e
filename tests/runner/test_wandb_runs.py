"""Which Weights & Biases run gets a run's metrics. wandb itself is a mock here."""

import hashlib
import importlib.machinery
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import QUICK, ROOT, read_json

import asyncrl

RUN = Path("train_dir/run")


@pytest.fixture
def train(monkeypatch):
    """Trains, and gives the arguments of `wandb.init`."""
    wandb = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec("wandb", None, origin="mock"))
    monkeypatch.setitem(sys.modules, "wandb", wandb)

    def train(steps, config=None, **settings):
        wandb.reset_mock()
        asyncrl.run(config, **{"experiment": "run", "with_wandb": True, "train_for_steps": steps} | settings)
        return wandb.init.call_args.kwargs

    return train


def test_a_resume_continues_the_run_there_and_a_new_start_does_not(train):
    settings = QUICK | {"env": "toy_discrete", "wandb_user": "team", "wandb_group": "g", "wandb_tags": "a b"}
    first = train(32, **settings)
    assert (first["entity"], first["group"], first["tags"]) == ("team", "g", ("a", "b"))
    second = train(32, **settings, restart_behavior="overwrite")["id"]
    assert train(64)["id"] == second != first["id"]
    Path("train_dir").rename("moved")
    assert train(96, train_dir="moved")["id"] == second
    assert train(32, "moved/run/config.json")["id"] != second


def test_a_run_of_format_1_keeps_its_name_there_also_when_it_is_moved(train):
    shutil.copytree(ROOT / "tests/released/v1_appo_gru", RUN)
    name = hashlib.sha256(f"{RUN.absolute()}{read_json(RUN / 'config.json')['seed']}".encode()).hexdigest()[:16]
    assert train(400)["id"] == name
    (RUN / "wandb/run-20260101_090000-discarded").mkdir(parents=True)
    (RUN / f"wandb/offline-run-20260102_090000-{name}").mkdir()
    Path("train_dir").rename("moved")
    assert train(500, train_dir="moved")["id"] == name
