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

from asyncrl.envs.doom.tasks import DoomTask
from asyncrl.system import descriptors
from asyncrl.system.orphans import OrphanCleaner
from asyncrl.system.signals import blocked_signals

_CHDIR_LOCK = threading.Lock()
_SHM = Path("/dev/shm")


def configure(
    task: DoomTask, wad: Path, buttons: list[str], variables: tuple[str, ...], resolution: str
) -> vizdoom.DoomGame:
    game = vizdoom.DoomGame()
    game.set_doom_scenario_path(str(wad))
    game.set_doom_config_path(os.devnull)
    game.set_doom_map("map01")
    game.set_doom_skill(task.skill)
    game.set_mode(vizdoom.Mode.PLAYER)
    game.set_window_visible(False)
    game.set_screen_resolution(getattr(vizdoom.ScreenResolution, resolution))
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_render_hud(task.hud)
    game.set_render_weapon(task.weapon)
    game.set_render_crosshair(task.battle_map or task.crosshair)
    game.set_render_decals(False)
    game.set_render_particles(False)
    game.set_episode_start_time(task.start_tic)
    game.set_episode_timeout(0)  # the engine's own timeout gives no final frame to bootstrap from
    game.set_living_reward(task.living_reward)
    game.set_death_penalty(task.death_penalty)
    game.set_available_buttons([getattr(vizdoom.Button, name) for name in buttons])
    game.set_available_game_variables([getattr(vizdoom.GameVariable, name) for name in variables])
    return game


def launch(*games: vizdoom.DoomGame) -> list[psutil.Process]:
    """The engines' processes. The players of one match start together, since each waits for the others."""
    try:
        # An engine inherits the signal mask. Left unblocked, Ctrl-C would end it and look like a crash.
        with blocked_signals(), _CHDIR_LOCK, _in_a_scratch_folder():
            engines = _init_on_lifelines(games)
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
    """An engine writes into its working directory as it starts. If the start fails or is killed, it is undone."""
    scratch = Path(tempfile.gettempdir()).resolve() / f"asyncrl-doom-{uuid.uuid4().hex}"
    janitor, failed = OrphanCleaner("undo_doom_launch", str(scratch)), True
    janitor.tell(" ".join(path.name for path in _SHM.glob("ViZDoom*") if path.name.isprintable()))
    try:
        scratch.mkdir(0o700)
        (scratch / "_vizdoom").mkdir()  # engines that start together would race to
        with contextlib.chdir(scratch):
            yield
        shutil.rmtree(scratch, ignore_errors=True)
        failed = False
    finally:
        janitor.dismiss(after_the_chore=failed)


def _init_on_lifelines(games: tuple[vizdoom.DoomGame, ...]) -> list[psutil.Process]:
    """An engine whose parent is killed would wait for it for ever. So have the kernel kill the engine too.

    The engine inherits the read end of a pipe, set to signal it when the write end, which only we hold, closes.
    """
    with contextlib.ExitStack() as stack:
        lifeline = Path(f"/proc/self/fd/{_lifeline(os.getpid())}")  # opened anew, as each opening has one owner
        ends = {game: stack.enter_context(lifeline.open("rb")) for game in games if hasattr(fcntl, "F_SETSIG")}  # Linux
        for end in ends.values():
            os.set_inheritable(end.fileno(), True)
        others = set(psutil.Process().children())
        with ThreadPoolExecutor(len(games)) as pool:
            guests = [pool.submit(game.init) for game in games[1:]]
            games[0].init()
            for guest in guests:
                guest.result()
        engines = {}
        for child, game in itertools.product(set(psutil.Process().children()) - others, games):
            with contextlib.suppress(psutil.Error):
                if game.get_instance_id() in child.cmdline():
                    engines[game] = child
        for game in engines.keys() & ends.keys():
            fcntl.fcntl(ends[game], fcntl.F_SETOWN, engines[game].pid)
            fcntl.fcntl(ends[game], fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(ends[game], fcntl.F_SETFL, os.O_ASYNC)
    return list(engines.values())


@functools.cache
def _lifeline(_owner: int) -> int:
    read, write = os.pipe()
    descriptors.keep_from_forks(write)
    return read
