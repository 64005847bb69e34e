"""Each algorithm is declared once, in its spec."""

import ast
import subprocess
import sys

import pytest
from helpers import ROOT

from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.config.fields import settings_of
from asyncrl.config.settings import Config


def test_no_code_outside_the_specs_tests_an_algorithms_name():
    """RLlib's translator tests the names of RLlib's algorithms, and the Atari table those of published results."""
    exempt = ("algorithms/", "experiments/sweeps/rllib", "experiments/reports/atari")
    names = ALGORITHMS.keys() - {"c51", "iqn"}  # those two are also values of `distributional`
    found = [
        f"{path.name}:{node.lineno}"
        for path in (ROOT / "asyncrl").rglob("*.py")
        if not path.relative_to(ROOT / "asyncrl").as_posix().startswith(exempt)
        for test in ast.walk(ast.parse(path.read_text()))
        if isinstance(test, ast.Compare | ast.MatchValue)
        for node in ast.walk(test)
        if isinstance(node, ast.Constant) and node.value in names
    ]
    assert not found


@pytest.mark.parametrize("spec", ALGORITHMS.values(), ids=ALGORITHMS)
def test_a_spec_names_only_real_settings_and_algorithms(spec):
    assert {*spec.settings_read, *spec.unused, *spec.defining_settings} <= settings_of(Config).keys()
    assert spec.training_mode == "asynchronous" or ALGORITHMS[spec.alternative].training_mode != spec.training_mode


def test_the_specs_and_the_help_import_no_torch():
    program = "import sys, asyncrl.train as t; t.COMMAND.main(['--help']); sys.exit('torch' in sys.modules)"
    assert "--dpp_eta" in subprocess.check_output([sys.executable, "-c", program], text=True)
