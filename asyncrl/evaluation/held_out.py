"""Checking the env that `--eval_env_kwargs` describes."""

from collections.abc import Iterator
from contextlib import contextmanager

from asyncrl.core.errors import SettingsError
from asyncrl.envs.probe import Probe


@contextmanager
def blaming_eval_env_kwargs() -> Iterator[None]:
    """Make a message about the env's keywords name the setting that gave them."""
    try:
        yield
    except SettingsError as error:
        if "--env_kwargs" not in str(error):
            raise
        raise SettingsError(str(error).replace("--env_kwargs", "--eval_env_kwargs")) from None


def check_same_interface(evaluated: Probe, trained: Probe) -> None:
    """Raise unless policies for the `trained` env can play the `evaluated` one."""
    fix = "Use it only for keywords that keep the spaces and the agents, such as those that choose levels."
    if list(evaluated.agents) != list(trained.agents) or evaluated.turn_based != trained.turn_based:
        raise SettingsError(f"--eval_env_kwargs changes the env's agents, or how they take turns. {fix}")
    pairs = zip((evaluated.spaces, *evaluated.agents.values()), (trained.spaces, *trained.agents.values()), strict=True)
    for spaces, trained_spaces in pairs:
        lost_mask = "it has no action mask" if trained_spaces.masked and not spaces.masked else None
        if mismatch := spaces.mismatch(trained_spaces) or lost_mask:
            raise SettingsError(f"The env of --eval_env_kwargs does not fit the policy: {mismatch}. {fix}")
