"""Starting a ViZDoom engine so that it leaves no file or process behind, however it ends."""

import contextlib
import fcntl
import functools
import itertools
import os
import shutil
import signal
import tempfile
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import vizdoom

from asyncrl.envs.doom.tasks import DoomScenario
from asyncrl.system import descriptors
from asyncrl.system.orphans import OrphanCleaner
from asyncrl.system.signals import blocked_signals

_CHDIR_LOCK = threading.Lock()
_SHM = Path("/dev/shm")


def configure(
    scenario: DoomScenario, wad: Path, buttons: list[str], variables: tuple[str, ...], resolution: str
) -> vizdoom.DoomGame:
    game = vizdoom.DoomGame()
    game.set_doom_scenario_path(str(wad))
    game.set_doom_config_path(os.devnull)
    game.set_doom_map("map01")
    game.set_doom_skill(scenario.skill)
    game.set_mode(vizdoom.Mode.PLAYER)
    game.set_window_visible(False)
    game.set_screen_resolution(getattr(vizdoom.ScreenResolution, resolution))
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_render_hud(scenario.hud)
    game.set_render_weapon(scenario.weapon)
    game.set_render_crosshair(scenario.battle_map or scenario.crosshair)
    game.set_render_decals(False)
    game.set_render_particles(False)
    game.set_episode_start_time(scenario.start_tic)
    game.set_episode_timeout(0)  # the engine's own timeout gives no final frame to bootstrap from
    game.set_living_reward(scenario.living_reward)
    game.set_death_penalty(scenario.death_penalty)
    game.set_available_buttons([getattr(vizdoom.Button, name) for name in buttons])
    game.set_available_game_variables([getattr(vizdoom.GameVariable, name) for name in variables])
    return game


def launch(*games: vizdoom.DoomGame) -> list[psutil.Process]:
    """Start the engines and return their processes. A match's players start together, as they wait for each other."""
    try:
        # An engine inherits the signal mask. Left unblocked, Ctrl-C would end it and look like a crash.
        with blocked_signals(), _CHDIR_LOCK, _in_a_scratch_folder():
            engines = _init_with_parent_death_signal(games)
            # Both sides have mapped these by now. Without names, they cannot outlive the processes.
            for file in (file for game in games for file in _SHM.glob(f"ViZDoom*{game.get_instance_id()}")):
                file.unlink(missing_ok=True)
    except BaseException:
        for game in games:
            game.close()
        raise
    return engines


@contextlib.contextmanager
def _in_a_scratch_folder() -> Iterator[None]:
    """An engine writes to its working directory as it starts. If the start fails or is killed, clean up after it."""
    scratch = Path(tempfile.gettempdir()).resolve() / f"asyncrl-doom-{uuid.uuid4().hex}"
    cleaner, failed = OrphanCleaner("undo_doom_launch", str(scratch)), True
    cleaner.set_argument(" ".join(path.name for path in _SHM.glob("ViZDoom*") if path.name.isprintable()))
    try:
        scratch.mkdir(0o700)
        (scratch / "_vizdoom").mkdir()  # engines that start together would race to create it
        with contextlib.chdir(scratch):
            yield
        shutil.rmtree(scratch, ignore_errors=True)
        failed = False
    finally:
        cleaner.dismiss(run_cleanup=failed)


def _init_with_parent_death_signal(games: tuple[vizdoom.DoomGame, ...]) -> list[psutil.Process]:
    """Start engines that the kernel kills when this process dies. Otherwise they would wait for it for ever.

    The engine inherits the read end of a pipe, set to signal it when the write end, which only we hold, closes.
    """
    with contextlib.ExitStack() as stack:
        # Reopened for each engine, since an open file description has only one signal owner.
        pipe = Path(f"/proc/self/fd/{_parent_pipe(os.getpid())}")
        read_ends = {
            game: stack.enter_context(pipe.open("rb")) for game in games if hasattr(fcntl, "F_SETSIG")
        }  # Linux
        for read_end in read_ends.values():
            os.set_inheritable(read_end.fileno(), True)
        existing = set(psutil.Process().children())
        with ThreadPoolExecutor(len(games)) as pool:
            clients = [pool.submit(game.init) for game in games[1:]]
            games[0].init()
            for client in clients:
                client.result()
        engines = {}
        for child, game in itertools.product(set(psutil.Process().children()) - existing, games):
            with contextlib.suppress(psutil.Error):
                if game.get_instance_id() in child.cmdline():
                    engines[game] = child
        for game in engines.keys() & read_ends.keys():
            fcntl.fcntl(read_ends[game], fcntl.F_SETOWN, engines[game].pid)
            fcntl.fcntl(read_ends[game], fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(read_ends[game], fcntl.F_SETFL, os.O_ASYNC)
    return list(engines.values())


@functools.cache
def _parent_pipe(_pid: int) -> int:
    read, write = os.pipe()
    descriptors.keep_from_forks(write)
    return read
