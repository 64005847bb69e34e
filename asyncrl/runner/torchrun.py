"""One rank of a job. Rank 0 plans the run and writes it. The others follow its settings, and write nothing."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from asyncrl.config.given import Given
from asyncrl.core.errors import SettingsError
from asyncrl.core.seeds import derive_seed
from asyncrl.runner.callbacks import Callback
from asyncrl.runner.launch import execute, train
from asyncrl.runner.monitoring.display import FaultsOnly
from asyncrl.runner.plan import Plan, make_plan
from asyncrl.runner.rendezvous import Rendezvous, rank_resources
from asyncrl.runs.folder import RunFolder
from asyncrl.system.ranks import Rank
from asyncrl.system.signals import StopRequest

Outcome = tuple[Path, dict[str, Any]]
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
_DISABLED_ON_OTHER_RANKS: dict[str, Any] = {
    "init_from": None,
    "eval_every_steps": None,
    "eval_opponent": None,
    "eval_video": False,
    "with_wandb": False,
    "save_replay_every_sec": 0.0,
}


async def train_as(rank: Rank, given: Mapping[str, Any], stop: StopRequest, callbacks: Sequence[Callback]) -> Outcome:
    """Every rank returns rank 0's folder and summary, and fails if any did."""
    with ExitStack() as stack:
        with stop.interrupting():
            stop.raise_if_signalled()
            rendezvous = Rendezvous(rank)
        stack.callback(rendezvous.leave)
        try:
            stack.enter_context(rank_resources(rank, wants_gpu=given.get("device") != "cpu"))
            train_rank = _train_other_rank if rank.index else _train_rank_0
            path, summary = await train_rank(rendezvous, given, stop, callbacks)
            stop.raise_if_signalled()
        except BaseException as error:
            text = str(error) if isinstance(error, Exception) else "It received a stop signal."
            rendezvous.post("end", error=text, refused=isinstance(error, SettingsError))
            raise
        rendezvous.post("end", path=str(path), summary=summary)
        with stop.interrupting():
            ends = [rendezvous.wait_for("end", other) for other in range(rank.count)]
        return Path(ends[0]["path"]), ends[0]["summary"]


async def _train_rank_0(
    rendezvous: Rendezvous, given: Mapping[str, Any], stop: StopRequest, callbacks: Sequence[Callback]
) -> Outcome:
    def share_plan(plan: Plan, folder: RunFolder) -> None:
        rendezvous.post(
            "plan", path=str(folder.path), record=plan.record(folder), progress=plan.first.progress.state_dict()
        )
        with stop.interrupting():
            for other in range(1, rendezvous.rank.count):
                rendezvous.wait_for("plan", other)

    if any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS):  # the folder now holds this job's progress
        given = Given.of(given).changed({"restart_behavior": "resume"})
    return await train(given, stop, callbacks, rendezvous.rank, share_plan)


async def _train_other_rank(
    rendezvous: Rendezvous, given: Mapping[str, Any], stop: StopRequest, callbacks: Sequence[Callback]
) -> Outcome:
    with stop.interrupting():
        message = rendezvous.wait_for("plan", 0)
        if "summary" in message:  # the run had already finished
            return Path(message["path"]), message["summary"]
        seed = derive_seed(message["record"]["seed"], "rank", rendezvous.rank.index)
        local = {name: given[name] for name in ("env", "env_wrappers", "plugin") if name in given}
        record = message["record"] | _DISABLED_ON_OTHER_RANKS | {"seed": seed}
        plan = make_plan(local, None, rank=rendezvous.rank, rank_0_record=record)
    plan.first.progress.load_state_dict(message["progress"])
    rendezvous.post("plan")
    folder = RunFolder(Path(message["path"]))
    with closing(plan.env_spec):
        display = FaultsOnly(f"Rank {rendezvous.rank.index}: ")
        return folder.path, await execute(plan, folder, display, stop, callbacks=callbacks)
