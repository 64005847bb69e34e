"""The update loop's seams: more loss terms, transforms, optimisers and after-update hooks."""

import copy
import dataclasses

import torch
from gymnasium.spaces import Box, Discrete
from helpers import make_config, random_trajectory

from asyncrl.core.spaces import Spaces
from asyncrl.learners.base import make_algorithm
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.learner import Learner
from asyncrl.learners.recipe import Loss


def build(change):
    """An IMPALA learner, with one batch ready, whose recipe has the fields that `change(recipe, model)` returns."""
    torch.manual_seed(0)
    config = make_config(algo="impala", rollout=4, batch_size=8, optimizer="adam", max_grad_norm=0)
    algorithm = make_algorithm(config, Spaces(Box(-1, 1, (3,)), Discrete(2)))
    model = algorithm.build_model()
    trajectory = random_trajectory(algorithm, model, 2)
    recipe = algorithm.recipe(model, Communicator())
    learner = Learner(model, config, Communicator(), dataclasses.replace(recipe, **change(recipe, model)))
    learner.add(trajectory)
    return learner


def test_an_added_term_adds_its_value_gradient_and_metrics():
    def penalty(update):
        size = update.model.action_head.weight.square().sum()
        return Loss(3 * size, {"size": size})

    plain, penalised = build(lambda *_: {}), build(lambda recipe, _: {"losses": [*recipe.losses, penalty]})
    updates = [learner.new_update(learner.source.next(learner)) for learner in (plain, penalised)]
    for learner, update in zip((plain, penalised), updates, strict=True):
        learner.loss(update).backward()
    before, after = (learner.model.action_head.weight for learner in (plain, penalised))
    torch.testing.assert_close(after.grad, before.grad + 6 * before.detach())
    torch.testing.assert_close(updates[1].metrics["loss"], updates[0].metrics["loss"] + 3 * updates[1].metrics["size"])


def test_a_transform_runs_before_the_loss_and_an_after_update_hook_sees_the_new_weights():
    def keep_first_step(update):
        update.valid = torch.zeros_like(update.valid)
        update.valid[0, 0] = True

    seen = []
    learner = build(
        lambda recipe, model: {
            "transforms": [*recipe.transforms, keep_first_step],
            "after_update": [lambda _: seen.append(model.action_head.weight.clone())],
        }
    )
    before = learner.model.action_head.weight.clone()
    assert learner.update(0.01)["trained_steps"] == 1
    assert torch.equal(seen[0], learner.model.action_head.weight) and not torch.equal(seen[0], before)


def test_two_optimisers_each_step_and_save_their_own_parameters():
    def split(_, model):
        actor = torch.nn.ModuleList([model.towers[0], model.action_head])
        return {"optimizers": {"actor": actor, "critic": torch.nn.ModuleList([model.towers[1], model.value_head])}}

    one, two = build(lambda *_: {}), build(split)
    torch.testing.assert_close(two.update(0.01), one.update(0.01))  # Adam is elementwise, so splitting changes nothing
    torch.testing.assert_close(two.model.state_dict(), one.model.state_dict())
    saved, restored = copy.deepcopy(two.state_dict()), build(split)
    restored.load_state_dict(saved)
    assert saved["actor"]["steps"] == saved["critic"]["steps"] == 1
    torch.testing.assert_close(restored.state_dict(), saved, rtol=0, atol=0)
