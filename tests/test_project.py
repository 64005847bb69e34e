"""The package as it is installed, and its docs."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import QUICK, ROOT, flags, read_lines

import asyncrl
from asyncrl.cli.flags import refuse_unknown, split_arguments
from asyncrl.runs.metrics import COLUMNS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_wheel_alone_trains_doom_from_another_folder(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "asyncrl", source / "asyncrl")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = "-m pip install --quiet --no-deps --no-index --no-build-isolation --target site ./source"
    subprocess.run([sys.executable, *install.split()], check=True)
    shutil.rmtree(source)
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    where = subprocess.check_output([sys.executable, "-c", "import asyncrl; print(asyncrl.__file__)"], **installed)
    assert Path(where).is_relative_to(tmp_path / "site")
    arguments = flags(**QUICK | {"serial_mode": False}, env="doom_battle", train_for_steps=64)
    assert "Saved at 64 steps" in subprocess.check_output(["site/bin/asyncrl", "train", *arguments], **installed)
    assert Path("site/asyncrl/models/kernels/fixed_point.c").exists()
    assert Path("site/asyncrl/graphs/cpu/kernels.c").exists()


def test_the_settings_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_settings.py"))["page"]()
    assert page == (ROOT / "docs/settings.md").read_text(), "run `make docs`"


@pytest.mark.parametrize(
    ("settings", "pages"),
    [
        ({"use_kl_loss": True}, ["algorithms"]),
        ({"algo": "dqn"}, ["q-learning", "replay"]),
        ({"algo": "sac", "env": "toy_continuous"}, ["sac", "replay"]),
    ],
)
def test_every_metric_is_explained(settings, pages):
    result = asyncrl.run(**QUICK, **{"env": "toy_discrete"} | settings, eval_every_steps=32, train_for_steps=64)
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("runs", *pages))
    names = [*read_lines(result.run_dir)[-1], *result.summary, *COLUMNS]
    assert not [name for name in names if f"`{name}`" not in text]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_links_lead_somewhere_and_their_flags_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for name, rest in re.findall(
        r"^(?:python -m asyncrl\.|asyncrl )(train|enjoy|evaluate|bench|sweep|report|export|push) (.*)", text, re.M
    ):
        groups = runpy.run_module(f"asyncrl.{name}")["COMMAND"].groups
        refuse_unknown(split_arguments(shlex.split(rest, comments=True), groups)[1], groups)
