import multiprocessing
import os

import numpy as np
import pytest
from helpers import wait_until

from asyncrl.core.trajectory import STATE, FieldSpec
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.queues import FastQueue, PipeQueue, Request, drain
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights

SPAWN = multiprocessing.get_context("spawn")


@pytest.mark.parametrize("memfd", [True, False])
def test_another_process_writes_the_same_memory_and_it_has_no_name(memfd, monkeypatch):
    if not memfd:
        monkeypatch.delattr(os, "memfd_create")
    shared = SharedArrays({"odd": FieldSpec((3,), "uint8"), "wide": FieldSpec((2, 2), "float64")})
    process = SPAWN.Process(target=exec, args=("shared['wide'][1] = 7", {"shared": shared}))
    process.start()
    process.join()
    assert shared["wide"].tolist() == [[0, 0], [7, 7]]
    assert not shared["odd"].any()
    assert os.fstat(shared.fd).st_nlink == 0


def test_slots_of_uneven_groups_do_not_overlap():
    slots = Slots({"x": FieldSpec((2,))}, rollout=4, widths=[3, 1], state_size=5)
    for slot in range(4):
        for view in slots.trajectory(slot).values():
            view[:] = slot
    for slot, width in enumerate([3, 3, 1, 1]):
        np.testing.assert_array_equal(slots.trajectory(slot)["x"], np.full((5, width, 2), slot, "f"), strict=True)
        np.testing.assert_array_equal(slots.trajectory(slot)[STATE], np.full((width, 5), slot, "f"), strict=True)


def test_a_new_worker_reclaims_all_but_the_learners_slots_and_invalidates_old_handles():
    slots = Slots({"x": FieldSpec()}, rollout=1, widths=[1, 1], state_size=0)
    assert slots.reclaim(1) == [2, 3]
    held, in_flight = slots.submit(2), slots.submit(3)
    assert slots.accept(held)
    assert slots.reclaim(1) == [3]
    assert not slots.accept(in_flight)
    returned = slots.release(held)
    assert not slots.accept(held)
    assert not slots.is_stale(returned)
    assert slots.reclaim(1, 1) == [2]
    assert slots.is_stale(returned)
    assert slots.accept(slots.submit(2))
    assert slots.reclaim(1, 1) == []


def test_a_link_that_was_left_in_the_middle_of_a_message_works_again():
    learner, worker = multiprocessing.Pipe()
    learner.send("lost")
    os.read(worker.fileno(), 4)
    drain(worker)
    learner.send("new")
    assert worker.recv() == "new"


def test_a_reader_skips_a_busy_snapshot_and_a_killed_writer_frees_it():
    weights = Weights({"w": FieldSpec((2,))})
    with weights.writing(3):
        weights["w"][:] = 1
    code = "import time\nwith weights.writing(4):\n weights['w'][0] = 2; time.sleep(100)"
    writer = SPAWN.Process(target=exec, args=(code, {"weights": weights}))
    writer.start()
    try:
        wait_until(lambda: weights["w"][0] == 2)
        with weights.reading(wait=False) as free:
            assert not free
    finally:
        writer.kill()
        writer.join()
    with weights.reading(wait=False) as free:
        assert free
    assert weights.version == 3


@pytest.mark.parametrize("capacity", [1, 500])
@pytest.mark.parametrize("queue_class", [FastQueue, PipeQueue])
def test_a_queue_holds_its_capacity_in_order(queue_class, capacity):
    queue = queue_class(capacity)
    sent = [tuple(Request(10**6 + i, 2**16)) for i in range(capacity)]
    for _ in range(3):
        for message in sent:
            queue.put(message)
        taken = []
        while more := queue.take_all(0):
            taken += more
        assert taken == sent
    assert queue.take_all(0.01) == []
