import numpy as np
import pytest
import torch
from helpers import make_config
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.learners.data.batch import Batcher
from asyncrl.learners.data.circular_buffer import CircularBuffer
from asyncrl.learners.optim.schedule import learning_rate


@given(widths=st.lists(st.integers(1, 7), min_size=1, max_size=8), batch_width=st.integers(1, 7))
def test_every_agent_lands_in_one_batch_with_its_state(widths, batch_width):
    batcher, count = Batcher(batch_width, torch.device("cpu")), 0
    for wanted in widths:
        width = min(wanted, batcher.free_capacity)
        ids = np.arange(count, count + width, dtype=np.float32)
        trajectory = {"x": np.stack([ids, -ids]), "state": ids[:, None].copy()}
        batcher.add(trajectory)
        trajectory["x"][:] = np.nan  # the slot is reused
        count += width
    assert len(batcher.full) == count // batch_width
    for i, batch in enumerate(batcher.full):
        ids = torch.arange(i * batch_width, (i + 1) * batch_width).float()
        assert torch.equal(batch.timesteps["x"], torch.stack([ids, -ids]))
        assert torch.equal(batch.state, ids[:, None])


def test_the_buffer_visits_batches_in_turn_and_ramps_up_their_uses():
    config = make_config(circular_buffer_size=2, num_epochs=3, rollout=1, batch_size=1)
    buffer, visits = CircularBuffer(config, torch.device("cpu")), ""
    for name in "abcde":
        buffer.add({"x": np.zeros((2, 1)), "state": np.array([[ord(name)]])})
    while buffer.ready():
        visits += chr(buffer.next(None).state)
    assert visits == "abcbcdcdede"


@pytest.mark.parametrize(
    ("schedule", "steps", "done", "rate"),
    [
        ("constant", 50, 0.5, 0.1),
        ("linear_decay", 50, 0.5, 0.05),
        ("linear_decay", 100, 1.0, 0.0),
        ("[[10, 1], [20, 3]]", 0, 0.0, 1),
        ("[[10, 1], [20, 3]]", 15, 0.0, 2),
        ("[[10, 1], [20, 3]]", 99, 0.0, 3),
    ],
)
def test_schedules(schedule, steps, done, rate):
    assert learning_rate(make_config(learning_rate=0.1, lr_schedule=schedule), steps, done) == pytest.approx(rate)
