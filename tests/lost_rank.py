"""A job in which rank 1 dies in the middle of an update, and rank 0's device then never responds.

Each rank runs it, with the device and whether rank 0 then hangs or raises. On a CPU, the blocked device is simulated.
"""

import os
import sys
import threading

import torch

import asyncrl
from asyncrl.workers.learner import distributed, host_copy
from asyncrl.workers.learner.worker import LearnerWorker

FATAL_UPDATE = 20


def main(device, loss):
    host_copy._MIN_PERIOD_SEC, host_copy._MAX_TIME_FRACTION, host_copy._STUCK_SEC = 0.0, 1e9, 1.0
    join, step, updates = (
        distributed.DistributedCommunicator.join,
        distributed.DistributedCommunicator.step,
        iter(range(1, 10**9)),
    )

    def hang(*_):
        threading.Event().wait()

    def join_as_on_a_gpu(communicator, *arguments):
        communicator.can_block_device = True
        join(communicator, *arguments)

    def step_or_die(communicator, optimizer, learning_rate):
        if (update := next(updates)) == FATAL_UPDATE:
            if os.environ["RANK"] == "1":
                os._exit(1)
            if device == "cpu":
                LearnerWorker.live_checkpoint = hang
                optimizer.weights.fill_(7)
                if loss == "hangs":
                    hang()
        result = step(communicator, optimizer, learning_rate)
        if update == FATAL_UPDATE - 1 and os.environ["RANK"] == "0":  # the next one may rescale the value head first
            torch.save(optimizer.weights.cpu().sort().values, "weights.pt")
        return result

    distributed.DistributedCommunicator.join, distributed.DistributedCommunicator.step = join_as_on_a_gpu, step_or_die
    settings = {"env": "toy_discrete", "num_envs": 4, "rollout": 8, "batch_size": 32, "serial_mode": True}
    asyncrl.run(**settings, device=device, experiment="run", train_for_steps="1M")


if __name__ == "__main__":
    main(*sys.argv[1:])
