"""Well-known suites whose Gymnasium ids exist only once their package has been imported.

The table is fixed, so an id from a saved run can never import anything else.
"""

import importlib
import importlib.util
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from asyncrl.core.errors import SettingsError
from asyncrl.core.user_threads import in_background


@dataclass(frozen=True)
class Suite:
    title: str
    prefixes: tuple[str, ...]
    """How the suite's ids begin."""
    requirements: str
    """The arguments for `pip install`."""
    modules: tuple[str, ...]
    """The modules that must be installed. Importing the last one registers the ids."""
    register_function: str | None = None
    """The function of that module to call, if importing it is not enough."""
    kwargs_name_code: bool = False
    """Whether its envs import classes that their keyword arguments name."""

    def register(self, env_id: str) -> None:
        if not all(importlib.util.find_spec(name.partition(".")[0]) for name in self.modules):
            raise SettingsError(
                f"{env_id} belongs to {self.title}, which is not installed. Run: pip install {self.requirements}"
            )
        with warnings.catch_warnings(), in_background():
            warnings.filterwarnings("ignore", module="glfw")  # DM Control looks for a display that only rendering needs
            try:
                module = importlib.import_module(self.modules[-1])
            except ImportError as error:
                raise SettingsError(
                    f"{env_id} belongs to {self.title}, which cannot be imported: {error}. "
                    f"Run: pip install --upgrade {self.requirements}"
                ) from None
        if self.register_function and not any(name.startswith(self.prefixes) for name in gymnasium.registry):
            getattr(module, self.register_function)()


_ROADS = "exit highway intersection lane-keeping merge parking racetrack random-road roundabout two-way u-turn"
SUITES = (
    Suite("MiniGrid", ("MiniGrid-", "BabyAI-"), "minigrid", ("minigrid",)),
    Suite("MinAtar", ("MinAtar/",), "minatar", ("minatar.gym",), "register_envs"),
    Suite("POPGym", ("popgym-",), "popgym", ("popgym",)),
    Suite("highway-env", tuple(f"{road}-" for road in _ROADS.split()), "highway-env", ("highway_env",), None, True),
    Suite("Shimmy's DM Control", ("dm_control/",), "shimmy dm_control", ("dm_control", "shimmy")),
)


def suite_of(env_id: str) -> Suite | None:
    return next((suite for suite in SUITES if env_id.startswith(suite.prefixes)), None)


def kwargs_may_name_code(settings: Mapping[str, Any]) -> bool:
    """Whether building a run's env could import code that its saved keyword arguments name."""
    suite = suite_of(str(settings["env"]))
    return bool(suite and suite.kwargs_name_code and (settings.get("env_kwargs") or settings.get("eval_env_kwargs")))
