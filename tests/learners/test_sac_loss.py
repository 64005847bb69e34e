"""SAC's three losses and their gradients, against a step-by-step version of the formulas."""

import copy

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from helpers import make_config, random_trajectory, rollouts_of
from torch import distributions

from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import Spaces
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import make_algorithm
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.noise import Noise
from asyncrl.learners.sac import TargetCritics
from asyncrl.models.distributions import SquashedGaussian

SPACES = Spaces(Dict(a=Box(-1, 1, (3,)), b=Discrete(2)), Box(-2, 4, (2,)))
SMALL = {"algo": "sac", "rollout": 2, "num_envs": 3, "batch_size": 24, "serial_mode": True, "gamma": 0.9, "tau": 0.25}
SMALL |= {"encoder_mlp_layers": [5], "actor_layers": [6], "q_head_layers": [6], "nonlinearity": "tanh", "rnn_size": 4}
SMALL |= {"replay_capacity": 600, "replay_start": 0, "num_atoms": 7, "v_min": -3, "v_max": 3, "initial_alpha": 0.3}
CASES = {
    "default": {},
    "reference": {"preset": "reference"},
    "wide enough to add gradients in place": {"q_head_layers": [400, 400], "distributional": None},
    "recurrent": {"use_rnn": True, "sequence_length": 4, "sequence_overlap": 2, "burn_in": 2, "prioritized": True},
}


def squashed(model, features):
    mean, log_std = model.actor(features).double().chunk(2)
    return mean, log_std.exp()


def draw(model, features, noise):
    mean, std = squashed(model, features)
    unsquashed = mean + std * noise
    action = unsquashed.tanh()
    return action.float(), (distributions.Normal(mean, std).log_prob(unsquashed) - (1 - action**2).log()).sum()


def twins(critics, features, action):
    """Each twin's value, and its outputs."""
    outputs = [twin(torch.cat((features, action))).double() for twin in critics.twins]
    return [(x[0] if critics.atoms is None else x.softmax(0) @ critics.atoms.double(), x) for x in outputs]


def projected(returns, probabilities, atoms):
    mass = torch.zeros(len(atoms), dtype=torch.float64)
    for z, p in zip(returns.clamp(atoms[0], atoms[-1]), probabilities, strict=True):
        upper = max(next(i for i, atom in enumerate(atoms) if atom >= z), 1)
        share = (z - atoms[upper - 1]) / (atoms[upper] - atoms[upper - 1])
        mass[upper] += p * share
        mass[upper - 1] += p * (1 - share)
    return mass


def literal_losses(model, target, c, batch, generator):
    steps, atoms, alpha = batch.steps, model.critics.atoms, model.log_alpha.exp().item()
    state = model({k: x[: c.burn_in] for k, x in batch.timesteps.items()}, batch.state)[1] if c.burn_in else batch.state
    features = model({k: x[c.burn_in :] for k, x in batch.timesteps.items()}, state.detach())[0]
    next_noise = torch.randn(steps["action"].shape, generator=generator)
    noise = torch.randn(steps["action"][:, :: c.actor_batch_stride].shape, generator=generator)
    critic, actor, temperature = [], [], []
    for t, i in steps["valid"].nonzero().tolist():
        with torch.no_grad():
            after, discount = features[steps["next"][t, i], i], steps["discount"][t, i]
            action, log_prob = draw(model, after, next_noise[t, i])
            value, logits = min(twins(target, after, action), key=lambda twin: twin[0])
            reward = model.inputs.rewards(steps["reward"][t, i], discount)
            returns = reward + discount * ((value if atoms is None else atoms.double()) - alpha * log_prob)
        for q, outputs in twins(model.critics, features[t, i], steps["action"][t, i]):
            if atoms is None:
                loss = (q - returns) ** 2 / 2
            else:
                loss = -(projected(returns, logits.softmax(0), atoms.double()) * outputs.log_softmax(0)).sum()
            critic.append(steps["weight"][i] * loss)
        if i % c.actor_batch_stride == 0:
            action, log_prob = draw(model, features[t, i], noise[t, i // c.actor_batch_stride])
            actor.append(alpha * log_prob - min(q for q, _ in twins(model.critics, features[t, i], action)))
            temperature.append(-model.log_alpha * (log_prob.item() + 2 * c.target_entropy_per_action))
    return 2 * sum(critic) / len(critic), sum(actor) / len(actor), sum(temperature) / len(temperature)


@pytest.mark.parametrize("case", CASES)
def test_each_loss_is_its_formula_and_trains_only_its_own_weights(case):
    torch.manual_seed(0)
    algorithm = make_algorithm(c := make_config("continuous", **SMALL | CASES[case]), SPACES)
    model = algorithm.build_model()
    stream = random_trajectory(algorithm, model, 3, rollouts=10)
    learner = build_learner(algorithm, model.place("cpu", "fp32", trainable=True), Communicator())
    for trajectory in rollouts_of(stream, 2):
        learner.add(trajectory)
    parts = {type(part): part for part in learner.recipe.stateful_parts}
    target, generator = parts[TargetCritics].critics, parts[Noise].generator
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.5 * torch.randn_like(parameter) / (parameter.shape[1] if parameter.dim() > 1 else 4) ** 0.5
    before, start, batch = copy.deepcopy(target), generator.get_state(), learner.source.next(learner)
    batch.steps["weight"] = 0.5 + torch.rand(len(batch.state))

    learner.loss(update := learner.new_update(batch)).backward()

    for old, new, online in zip(before.parameters(), target.parameters(), model.critics.parameters(), strict=True):
        torch.testing.assert_close(new, 0.75 * old + 0.25 * online)
    for parameter in model.parameters():  # so that the literal pass adds nothing to them
        parameter.found, parameter.grad = parameter.grad, None
    critic, actor, temperature = literal_losses(model, target, c, batch, generator.set_state(start))
    assert update.metrics["critic_loss"].item() == pytest.approx(critic.item(), rel=1e-4)
    assert update.metrics["policy_loss"].item() == pytest.approx(actor.item(), rel=1e-4, abs=1e-5)
    trained_by = {"towers": critic, "critics": critic, "actor": actor, "log_alpha": temperature}
    for name, parameter in model.named_parameters():
        [expected] = torch.autograd.grad(trained_by[name.partition(".")[0]], parameter, retain_graph=True)
        assert expected.any(), name
        torch.testing.assert_close(parameter.found, expected, rtol=1e-3, atol=1e-5, msg=f"{name}: {{}}".format)


def test_the_log_probability_of_an_action_is_torchs_and_stays_finite_at_the_bounds():
    torch.manual_seed(0)
    policy = SquashedGaussian(torch.randn(50, 3), torch.randn(50, 3) / 4 - 1)
    action, log_prob = policy.sample(None)
    normal = distributions.Normal(policy.mean, policy.log_std.exp())
    expected = distributions.TransformedDistribution(normal, distributions.TanhTransform()).log_prob(action).sum(-1)
    torch.testing.assert_close((log_prob, policy.log_prob(action)), (expected, expected), rtol=1e-3, atol=1e-3)
    saturated = SquashedGaussian(torch.tensor([-200.0, 200.0]), torch.zeros(2))
    assert saturated.sample(None)[1].isfinite() and saturated.log_prob(torch.tensor([-1.0, 7.0])).isfinite()


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (Discrete(2), "cannot take the discrete actions.*rainbow"),
        (Tuple([Discrete(2), Box(-1, 1, (1,))]), "cannot take the discrete actions"),
        (Box(0, float("inf"), (1,)), "finite bounds"),
    ],
)
def test_actions_that_it_cannot_take_are_refused(actions, message):
    with pytest.raises(SettingsError, match=message):
        make_algorithm(make_config("continuous", algo="sac"), Spaces(Box(-1, 1, (3,)), actions))


def test_the_heads_see_the_whole_observation_and_previous_step():
    config = make_config("continuous", algo="sac", use_prev_action_reward=True)
    model = make_algorithm(config, SPACES).build_model()
    assert model.feature_size == 3 + 2 + 2 + 1 and not list(model.towers.parameters())


def test_the_first_update_copies_the_critics_as_they_are_then():
    algorithm = make_algorithm(make_config("continuous", **SMALL), SPACES)
    model = algorithm.build_model()
    stream = random_trajectory(algorithm, model, 3, rollouts=10)
    learner = build_learner(algorithm, model.place("cpu", "fp32", trainable=True), Communicator())
    learner.optimizers["optimizer"].weights.normal_()  # as rank 0's broadcast does
    for trajectory in rollouts_of(stream, 2):
        learner.add(trajectory)
    learner.update(0)
    torch.testing.assert_close(learner.state_dict()["target"], model.critics.state_dict(), rtol=0, atol=0)
