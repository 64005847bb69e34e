import asyncio
import logging
from pathlib import Path

from helpers import PROCESSES, QUICK

import asyncrl
from asyncrl.core import log


def test_outside_a_run_only_warnings_are_printed(capsys):
    logger = logging.getLogger("asyncrl.anything")
    with log.captured() as texts:
        logger.info("kept")
    logger.info("dropped")
    logger.warning("100% printed")
    assert (texts, *capsys.readouterr()) == (["kept"], "", "100% printed\n")


def test_two_runs_in_one_process_each_log_to_their_own_folder():
    async def both():
        runs = (asyncrl.run_async(**QUICK, env="toy_discrete", experiment=f"run{n}", train_for_steps=n) for n in steps)
        await asyncio.gather(*runs)

    steps = 320, 640
    asyncio.run(both())
    for count in steps:
        text = Path(f"train_dir/run{count}/train.log").read_text()
        assert text.count("Saved at") == text.count(f"Saved at {count} steps") == 1


def test_a_users_handler_gets_each_message_of_a_worker_once(monkeypatch):
    settings = PROCESSES | {"env": "toy_discrete", "algo": "dqn", "experiment": "run"}
    asyncrl.run(**settings | {"serial_mode": True}, train_for_steps=200)
    logger, handler = logging.getLogger("asyncrl"), logging.FileHandler("mine.log")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, handler])
    asyncrl.run(**settings, serial_mode=False, train_for_steps=400)
    handler.close()
    for path in ("mine.log", "train_dir/run/train.log"):
        assert Path(path).read_text().count("Restored the replay") == 1
