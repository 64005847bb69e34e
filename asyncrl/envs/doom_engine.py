"""Starting a ViZDoom engine so that it leaves no file or process behind, however it ends."""

import contextlib
import fcntl
import functools
import os
import shutil
import signal
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

import envpool_assets
import psutil
import vizdoom

from asyncrl import descriptors
from asyncrl.envs.doom_tasks import DoomTask
from asyncrl.janitor import Janitor
from asyncrl.signals import blocked_signals

VARIABLES = ("SELECTED_WEAPON", "SELECTED_WEAPON_AMMO", "HEALTH", "USER2")

_CHDIR_LOCK = threading.Lock()
_SHM = Path("/dev/shm")


def start_engine(task: DoomTask, buttons: list[str], resolution: str) -> vizdoom.DoomGame:
    maps = envpool_assets.asset_path() / "vizdoom" / "maps" if task.battle_map else Path(vizdoom.scenarios_path)
    game = vizdoom.DoomGame()
    game.set_doom_scenario_path(str(maps / task.wad))
    game.set_doom_config_path(os.devnull)
    game.set_doom_map("map01")
    game.set_doom_skill(task.skill)
    game.set_mode(vizdoom.Mode.PLAYER)
    game.set_window_visible(False)
    game.set_screen_resolution(getattr(vizdoom.ScreenResolution, resolution))
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_render_hud(task.hud)
    game.set_render_weapon(task.weapon)
    game.set_render_crosshair(task.battle_map)
    game.set_render_decals(False)
    game.set_render_particles(False)
    game.set_episode_start_time(task.start_tic)
    game.set_episode_timeout(0)  # the engine's own timeout gives no final frame to bootstrap from
    game.set_living_reward(task.living_reward)
    game.set_death_penalty(task.death_penalty)
    game.set_available_buttons([getattr(vizdoom.Button, name) for name in buttons])
    game.set_available_game_variables([getattr(vizdoom.GameVariable, name) for name in VARIABLES])
    try:
        _launch(game)
    except BaseException:
        game.close()
        raise
    return game


def _launch(game: vizdoom.DoomGame) -> None:
    # The engine inherits the signal mask. Left unblocked, Ctrl-C would end it and look like a crash.
    with blocked_signals(), _CHDIR_LOCK, _in_a_scratch_folder():
        _init_on_a_lifeline(game)
        # Both sides have mapped these by now. Without names, they cannot outlive the processes.
        for file in _SHM.glob(f"ViZDoom*{game.get_instance_id()}"):
            file.unlink(missing_ok=True)


@contextlib.contextmanager
def _in_a_scratch_folder() -> Iterator[None]:
    """An engine writes into its working directory as it starts. If the start fails or is killed, it is undone."""
    scratch = Path(tempfile.gettempdir()).resolve() / f"asyncrl-doom-{uuid.uuid4().hex}"
    janitor, failed = Janitor("undo_doom_launch", str(scratch)), True
    janitor.tell(" ".join(path.name for path in _SHM.glob("ViZDoom*") if path.name.isprintable()))
    try:
        scratch.mkdir(0o700)
        with contextlib.chdir(scratch):
            yield
        shutil.rmtree(scratch, ignore_errors=True)
        failed = False
    finally:
        janitor.dismiss(after_the_chore=failed)


def _init_on_a_lifeline(game: vizdoom.DoomGame) -> None:
    """An engine whose parent is killed would wait for it for ever. So have the kernel kill the engine too.

    The engine inherits the read end of a pipe, set to signal it when the write end, which only we hold, closes.
    """
    if not hasattr(fcntl, "F_SETSIG"):  # Linux only
        game.init()
        return
    with Path(f"/proc/self/fd/{_lifeline(os.getpid())}").open(
        "rb"
    ) as end:  # opened anew, as each opening has one owner
        os.set_inheritable(end.fileno(), True)
        others = set(psutil.Process().children())
        game.init()
        for child in set(psutil.Process().children()) - others:
            with contextlib.suppress(psutil.Error):
                if game.get_instance_id() in child.cmdline():
                    fcntl.fcntl(end, fcntl.F_SETOWN, child.pid)
                    fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                    fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


@functools.cache
def _lifeline(_owner: int) -> int:
    read, write = os.pipe()
    descriptors.keep_from_forks(write)
    return read
