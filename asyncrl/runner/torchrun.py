"""One rank of a job. Rank 0 plans the run and writes it. The others follow its settings, and write nothing."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from asyncrl.config.given import Given
from asyncrl.core.errors import SettingsError
from asyncrl.core.seeds import derive_seed
from asyncrl.runner.callbacks import Callback
from asyncrl.runner.launch import execute, train
from asyncrl.runner.monitoring.display import FaultsOnly
from asyncrl.runner.plan import Plan, make_plan
from asyncrl.runner.rendezvous import Rendezvous, own_share
from asyncrl.runs.folder import RunFolder
from asyncrl.system.ranks import Rank
from asyncrl.system.signals import StopRequest

Outcome = tuple[Path, dict[str, Any]]
_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
_LEFT_TO_RANK_0: dict[str, Any] = {
    "init_from": None,
    "eval_every_steps": None,
    "eval_opponent": None,
    "eval_video": False,
}
_LEFT_TO_RANK_0 |= {"with_wandb": False, "save_replay_every_sec": 0.0}


async def train_as(rank: Rank, given: Mapping[str, Any], stop: StopRequest, callbacks: Sequence[Callback]) -> Outcome:
    """Every rank returns rank 0's folder and summary, and fails if any did."""
    with ExitStack() as stack:
        with stop.interrupting():
            stop.raise_if_signalled()
            rendezvous = Rendezvous(rank)
        stack.callback(rendezvous.leave)
        try:
            stack.enter_context(own_share(rank, wants_gpu=given.get("device") != "cpu"))
            path, summary = await (_follow if rank.index else _lead)(rendezvous, given, stop, callbacks)
            stop.raise_if_signalled()
        except BaseException as error:
            text = str(error) if isinstance(error, Exception) else "It was told to stop."
            rendezvous.post("end", error=text, refused=isinstance(error, SettingsError))
            raise
        rendezvous.post("end", path=str(path), summary=summary)
        with stop.interrupting():
            ends = [rendezvous.wait_for("end", other) for other in range(rank.count)]
        return Path(ends[0]["path"]), ends[0]["summary"]


async def _lead(
    rendezvous: Rendezvous, given: Mapping[str, Any], stop: StopRequest, callbacks: Sequence[Callback]
) -> Outcome:
    def share_plan(plan: Plan, folder: RunFolder) -> None:
        rendezvous.post(
            "plan", path=str(folder.path), record=plan.record(folder), progress=plan.first.progress.state_dict()
        )
        with stop.interrupting():
            for other in range(1, rendezvous.rank.count):
                rendezvous.wait_for("plan", other)

    if any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS):  # what is there is now this job's own work
        given = Given.of(given).changed({"restart_behavior": "resume"})
    return await train(given, stop, callbacks, rendezvous.rank, share_plan)


async def _follow(
    rendezvous: Rendezvous, given: Mapping[str, Any], stop: StopRequest, callbacks: Sequence[Callback]
) -> Outcome:
    with stop.interrupting():
        message = rendezvous.wait_for("plan", 0)
        if "summary" in message:  # the run had already finished
            return Path(message["path"]), message["summary"]
        seed = derive_seed(message["record"]["seed"], "rank", rendezvous.rank.index)
        own = {name: given[name] for name in ("env", "plugin") if name in given}
        plan = make_plan(own, None, rank=rendezvous.rank, lead=message["record"] | _LEFT_TO_RANK_0 | {"seed": seed})
    plan.first.progress.load_state_dict(message["progress"])
    rendezvous.post("plan")
    folder = RunFolder(Path(message["path"]))
    return folder.path, await execute(
        plan, folder, FaultsOnly(f"Rank {rendezvous.rank.index}: "), stop, callbacks=callbacks
    )
