"""The replay in memory and on disk."""

import dataclasses
import errno
import itertools
import json
import os
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.core.errors import SettingsError
from asyncrl.core.trajectory import FieldSpec, step_fields
from asyncrl.envs.batch.factory import make_env_batch
from asyncrl.envs.probe import probe
from asyncrl.envs.registry import find_env_spec
from asyncrl.replay.archive import Archive, UnusableReplay, check_version
from asyncrl.replay.layout import Layout
from asyncrl.replay.replay import Items, Replay
from asyncrl.replay.sum_tree import SumTree

FIELDS = {"obs": FieldSpec((3, 2), "int64"), "action": FieldSpec((1,)), "reward": FieldSpec()}
FIELDS |= dict.fromkeys(("first", "valid", "terminated"), FieldSpec((), "bool"))


def make(alpha=1.0, **sizes):
    plain = {"inputs": ("obs", "first"), "stacked": "obs", "state_size": 1, "capacity": 64, "envs": 2, "rollout": 4}
    return Replay(Layout(FIELDS, **plain | sizes), gamma=0.5, alpha=alpha, seed=0)


def stack(env, timestep):
    """Each frame is [env, its timestep], counted from 1. Those from before the stream are blank."""
    return [[env + 1, at + 1] if at >= 0 else [0, 0] for at in (timestep - 2, timestep - 1, timestep)]


def feed(replay, envs=(0, 1), rollouts=1, **changes):
    """Episodes never end. A timestep's reward and state are its number."""
    rollout = replay.layout.rollout
    padding = -(-replay.layout.burn_in // rollout) * rollout
    for _ in range(rollouts):
        timesteps = replay.store.end[list(envs)] - padding + np.arange(rollout + 1)[:, None]
        obs = np.array([[stack(env, timestep) for env, timestep in zip(envs, line, strict=True)] for line in timesteps])
        flags = {"first": timesteps == 0, "valid": timesteps >= 0, "terminated": timesteps < 0}
        numbers = {
            "action": timesteps[..., None],
            "reward": timesteps,
            "state": timesteps[0, :, None],
            "env": np.array([envs]),
        }
        replay.add({"obs": obs, **flags, **numbers} | changes)


def starts(replay, items):
    return items.numbers * replay.layout.stride


@given(st.lists(st.sampled_from([0, 0, 1e-9, 0.1, 1, 3, 1e9]), min_size=1, max_size=1100).filter(any))
def test_the_tree_finds_what_a_running_sum_does_and_never_an_empty_leaf(weights):
    tree, weights = SumTree(len(weights)), np.array(weights, float)
    tree.set(np.arange(len(weights)), 7.0)
    tree.set(np.arange(len(weights)), weights)
    sums = weights.cumsum()
    fractions = np.concatenate(([0, 1, 1 + 1e-9], sums / sums[-1], np.random.default_rng(0).random(50)))
    found = tree.find(fractions)
    assert (weights[found] > 0).all()
    assert ((sums - weights)[found] <= (fractions + 1e-8) * sums[-1]).all()
    assert (sums[found] >= (fractions - 1e-8) * sums[-1]).all()


def test_items_are_drawn_and_weighted_by_priority_to_the_power_alpha_once():
    replay = make(alpha=0.5)
    feed(replay, envs=[0])
    replay.update_priorities(replay.held(), np.array([1.0, 4, 16]))
    sample = replay.sample(7000, beta=0.5)
    assert np.bincount(sample.items.numbers).tolist() == pytest.approx([1000, 2000, 4000], abs=1)
    assert sample.steps["weight"] == pytest.approx(np.array([1, 2, 4])[sample.items.numbers] ** -0.5)
    feed(replay, envs=[1])
    assert replay.tree.leaves[replay.leaves(replay.held())].tolist() == [1, 2, 4, 4, 4, 4], "new ones get the highest"


@given(
    rollout=st.integers(1, 4),
    strides=st.integers(1, 2),
    overlap=st.integers(0, 3),
    burn_in=st.integers(0, 5),
    n_step=st.integers(1, 6),
    turns=st.lists(st.sampled_from([(0,), (1,), (0, 1)]), max_size=25),
)
def test_every_sample_is_whole_and_every_step_is_in_one(rollout, strides, overlap, burn_in, n_step, turns):
    sizes = {"rollout": rollout, "stride": strides * rollout, "burn_in": burn_in, "n_step": n_step, "recurrent": True}
    sizes["length"] = length = sizes["stride"] + overlap
    replay = make(**sizes, capacity=make(**sizes).layout.min_capacity)
    padding, trained = -(-burn_in // rollout) * rollout, set()
    for envs in [*turns, *[(0, 1)] * 20]:
        feed(replay, envs)
        if not replay.tree.total:
            continue
        items, timesteps, steps = replay.sample(100, 1)
        for b, (env, start) in enumerate(zip(items.envs, starts(replay, items) - padding, strict=True)):
            real = [stack(env, timestep) for timestep in range(max(start, 0), start + replay.layout.window)]
            assert timesteps["obs"][max(-start, 0) :, b].tolist() == real
            assert steps["state"][b] == max(start, 0)
            assert steps["valid"][:, b].tolist() == [start + burn_in + t >= 0 for t in range(length)]
            trained |= {(env, timestep) for timestep in steps["action"][steps["valid"][:, b], b, 0]}
    assert trained == {
        (env, timestep) for env in (0, 1) for timestep in range(1 + int(max(r for e, r in trained if e == env)))
    }


def test_a_transition_is_its_first_timestep_and_the_one_n_steps_on():
    replay = make(n_step=3, state_size=0)
    feed(replay, rollouts=30)
    items, timesteps, steps = replay.sample(500, 1)
    assert set(items.numbers) == set(range(120 - 32 + 2, 120 - 3))
    assert timesteps["obs"].tolist() == [
        [stack(*item) for item in zip(items.envs, items.numbers + n, strict=True)] for n in (0, 3)
    ]
    assert steps["reward"][0] == pytest.approx(1.75 * items.numbers + 1)
    assert (steps["discount"] == 0.125).all()


def test_a_nearly_empty_replay_or_one_huge_priority_gives_any_batch_size():
    replay = make(n_step=3)
    feed(replay, envs=[1])
    assert Counter(zip(*replay.sample(100_000, 1).items, strict=True)) == {(1, 0): 100_000}
    feed(replay, rollouts=3)
    held = replay.held()
    replay.update_priorities(held, np.where(np.arange(len(held.envs)) == 4, 1e30, 0))
    sample = replay.sample(100_000, 1)
    assert set(zip(*sample.items, strict=True)) == {(0, 4)}
    assert np.isfinite(sample.steps["weight"]).all()


def test_a_late_or_nan_priority_changes_nothing():
    replay = make()
    feed(replay, rollouts=2)
    early = replay.sample(20, 1).items
    feed(replay, rollouts=9)
    before = replay.tree.leaves.copy()
    replay.update_priorities(early, np.full(20, 50.0))
    replay.update_priorities(replay.sample(2, 1).items, np.array([np.nan, np.inf]))
    assert (replay.tree.leaves == before).all()
    assert replay.max_priority == 1


def test_no_return_runs_into_the_episodes_of_a_new_worker():
    replay = make(n_step=3, stacked=None)
    feed(replay, envs=[0])
    feed(replay, envs=[0], first=np.arange(5)[:, None] == 0)
    items, timesteps, steps = replay.sample(100, 1)
    assert dict(zip(items.numbers, timesteps["obs"][1, :, -1, 1] - 1, strict=True)) == {0: 3, 1: 3, 2: 3, 4: 7}
    assert dict(zip(items.numbers, steps["reward"][0], strict=True)) == {0: 1, 1: 2, 2: 2, 4: 8}


def test_uses_are_counted_as_items_are_evicted():
    replay = make(stacked=None, envs=1, capacity=12)
    feed(replay, envs=[0])
    replay.update_priorities(replay.held(), np.array([5.0, 1, 0]))
    feed(replay, envs=[0], valid=np.zeros((5, 1), bool))
    replay.update_priorities(Items(np.array([0]), np.array([3])), np.zeros(1))
    replay.sample(6, 1)
    assert (replay.metrics()["replay_age_mean"], replay.metrics()["replay_never_sampled"]) == (0, None)
    assert replay.metrics()["replay_not_yet_sampled"] == 0.5
    feed(replay, envs=[0], rollouts=2)
    metrics = replay.metrics()
    assert {name: x for name, x in metrics.items() if "/" in name and x} == {
        "replay_uses/0": 2,
        "replay_uses/1": 1,
        "replay_uses/4-7": 1,
    }
    assert (metrics["replay_never_sampled"], metrics["replay_size"]) == (0.5, 12)


def test_the_age_is_the_steps_since_an_item_was_inserted():
    replay = make()
    feed(replay, envs=[0])
    first = replay.held()
    feed(replay, envs=[1], rollouts=3)
    replay.update_priorities(first, np.full(3, 1e30))
    replay.sample(4, 1)
    assert replay.metrics()["replay_age_mean"] == 12


def stacked_cartpole(padding):
    return FrameStackObservation(gymnasium.make("CartPole-v1", max_episode_steps=15), 3, padding_type=padding)


@pytest.mark.parametrize(
    ("env", "kwargs", "settings"),
    [
        ("atari_breakout", {}, {"atari_max_frames": 600}),
        ("atari_breakout", {}, {"atari_flicker": 0.5}),
        (stacked_cartpole, {"padding": "reset"}, {}),
        (stacked_cartpole, {"padding": "zero"}, {}),
    ],
)
def test_stacks_from_real_envs_come_back_exactly_though_each_frame_is_kept_once(env, kwargs, settings):
    env_spec = find_env_spec(env, kwargs, settings)
    spaces, random = probe(env_spec).spaces, np.random.default_rng(0)
    assert spaces.stacked
    fields = step_fields(spaces)
    x = {name: np.zeros((401, 2, *field.shape), field.dtype) for name, field in fields.items()}
    timesteps = [{name: field[t] for name, field in x.items()} for t in range(401)]
    group = make_env_batch(env_spec, spaces, range(2), 0, pytest.fail)
    group.reset(timesteps[0])
    for timestep, next_timestep in itertools.pairwise(timesteps):
        timestep["action"][:] = spaces.random_actions(random, 2)
        group.step(timestep, next_timestep)
    group.close()
    assert x["first"].sum() > 10 and x["episode_length"].any()
    replay = Replay(Layout(fields, ("obs",), "obs", 0, capacity=800, envs=2, rollout=4), 1, 0, 0)
    for t in range(0, 400, 4):
        replay.add({name: field[t : t + 5] for name, field in x.items()})
    assert replay.store.rings["obs"].nbytes * spaces.obs_leaves[0].shape[0] == x["obs"][:400].nbytes
    assert np.array_equal(replay.store.read(("obs",), np.arange(2), np.arange(400)[:, None])["obs"], x["obs"][:400])


def test_the_size_that_is_checked_is_the_size_that_is_allocated():
    replay = make(capacity=100_000, stride=4, length=4)
    arrays = (
        *replay.store.rings.values(),
        replay.store.states,
        *replay.tree._levels,
        replay.usage.uses,
        replay.usage.inserted_at,
    )
    assert 0.98 < sum(array.nbytes for array in arrays) / replay.layout.nbytes <= 1


def save(archive, replay):
    archive.begin_save(replay)()


def restored(replay, **changes):
    fresh = Replay(dataclasses.replace(replay.layout, **changes), 0.5, replay.alpha, 0)
    archive = Archive(Path("replay"))
    archive.restore(fresh)
    return fresh, archive


def contents(replay):
    """For each item: its timesteps, state, priority and uses."""
    items = replay.held()
    timesteps = replay.store.read(
        tuple(FIELDS), items.envs, starts(replay, items) + np.arange(replay.layout.window)[:, None]
    )
    states, leaves = replay.store.state_before(items.envs, starts(replay, items)), replay.leaves(items)
    return {
        item: (
            [x[:, b].tolist() for x in timesteps.values()],
            states[b].item(),
            replay.tree.leaves[leaf],
            replay.usage.uses[leaf],
        )
        for b, (item, leaf) in enumerate(zip(zip(*items, strict=True), leaves, strict=True))
    }


def use(replay):
    items = replay.sample(8, 1).items
    replay.update_priorities(items, 1.0 + items.numbers % 5)


def segments():
    return {path.name: path.stat().st_ino for path in Path("replay").glob("*.zst")}


@pytest.mark.parametrize("sizes", [{}, {"stride": 4, "length": 6, "burn_in": 3, "recurrent": True}], ids=str)
def test_saves_write_only_what_is_new_and_restore_everything(sizes):
    replay, archive = make(alpha=0.5, capacity=128, **sizes), Archive(Path("replay"))
    for rollouts in (4, 1, 0, 7, 3, 40, 2, 9):
        feed(replay, rollouts=rollouts)
        feed(replay, envs=[1])
        use(replay)
        before = segments()
        save(archive, replay)
        assert len(segments().items() - before.items()) == min(rollouts // 2 + 1, 8)
        assert len(segments()) <= 13
        again, archive = restored(replay)
        assert contents(again) == contents(replay)
        assert (again.steps, again.max_priority) == (replay.steps, replay.max_priority)
        assert (again.usage.histogram == replay.usage.histogram).all()
        replay = again


def test_a_slow_env_does_not_keep_old_files_for_ever():
    replay, archive = make(), Archive(Path("replay"))
    feed(replay)
    for _ in range(20):
        feed(replay, envs=[0], rollouts=3)
        save(archive, replay)
        assert len(segments()) <= 24
        assert contents(restored(replay)[0]) == contents(replay)


@pytest.mark.parametrize("capacity", [32, 256])
def test_the_capacity_may_change_on_a_restore(capacity):
    replay = make()
    feed(replay, rollouts=11)
    use(replay)
    save(Archive(Path("replay")), replay)
    before, after = contents(replay), contents(restored(replay, capacity=capacity)[0])
    assert after == {item: x for item, x in before.items() if item[1] >= 44 - capacity // 2 + 2}


@pytest.mark.parametrize("overwritten", [3, 8])
def test_timesteps_that_are_overwritten_during_a_save_are_left_out(overwritten):
    replay = make()
    feed(replay, rollouts=8)
    before, write = contents(replay), Archive(Path("replay")).begin_save(replay)
    feed(replay, envs=[0], rollouts=overwritten)
    write()
    assert contents(restored(replay)[0]) == {
        item: x for item, x in before.items() if item[0] == 1 or item[1] >= 4 * overwritten + 2
    }


def test_a_failed_save_keeps_the_previous_one_and_leaves_no_files(monkeypatch):
    replay, archive = make(), Archive(Path("replay"))
    feed(replay, rollouts=8)
    save(archive, replay)
    saved, files, fsync = contents(replay), set(Path("replay").iterdir()), os.fsync
    feed(replay, rollouts=3)
    for writes in range(4):
        left = iter(range(writes))

        def filling_up(fd, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", filling_up)
        with pytest.raises(OSError, match="No space"):
            save(archive, replay)
        assert (contents(restored(replay)[0]), set(Path("replay").iterdir())) == (saved, files)
    monkeypatch.setattr(os, "fsync", fsync)
    save(archive, replay)
    assert contents(restored(replay)[0]) == contents(replay)


def test_any_damage_to_a_file_is_noticed():
    replay = make()
    feed(replay, rollouts=2)
    save(Archive(Path("replay")), replay)
    for path in list(Path("replay").iterdir()):
        whole = path.read_bytes()
        flipped = (whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in range(0, len(whole), 7))
        for damaged in (b"", whole[: len(whole) // 2], whole[:-6], *flipped):
            path.write_bytes(damaged)
            try:
                assert contents(restored(replay)[0]) == contents(replay), "only bytes that do not matter may change"
            except UnusableReplay as why:
                assert "is damaged" in str(why)
        path.unlink()
        with pytest.raises(UnusableReplay, match="is missing" if path.suffix == ".npz" else "is damaged"):
            restored(replay)
        path.write_bytes(whole)


def test_a_replay_of_another_shape_or_a_later_format_is_not_read():
    replay = make()
    feed(replay, rollouts=2)
    save(Archive(Path("replay")), replay)
    with pytest.raises(UnusableReplay, match="does not fit this run's num_envs"):
        restored(replay, envs=3)
    check_version(Path("replay"))
    np.savez("replay/index.npz", header=json.dumps({"format_version": 2}))
    with pytest.raises(SettingsError, match=r"format version 2.*Upgrade"):
        check_version(Path("replay"))
