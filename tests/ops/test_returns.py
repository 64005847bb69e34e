import literal
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.ops.returns import gae, vtrace

cases = given(
    seed=st.integers(0, 10**6),
    steps=st.integers(1, 9),
    width=st.integers(1, 3),
    gamma=st.sampled_from([0.0, 0.9, 1.0]),
    lam=st.sampled_from([0.0, 0.7, 1.0]),
)


def draw(seed, steps, width):
    random = np.random.default_rng(seed)
    shape = steps, width
    arrays = (
        random.normal(size=(steps + 1, width)),
        random.normal(size=shape),
        random.random(shape) < 0.2,
        random.random(shape) > 0.2,
        random.normal(size=shape),
    )
    return [torch.from_numpy(array) for array in arrays]


def on_policy_vtrace(values, rewards, discounts, valid, lam):
    return vtrace(values, rewards, discounts, valid, lam, torch.zeros_like(rewards))


@cases
def test_both_estimators_match_the_papers_sums(seed, steps, width, gamma, lam):
    values, rewards, terminated, valid, log_ratios = draw(seed, steps, width)
    arguments = values, rewards, gamma * (~terminated).double(), valid, lam
    results = torch.stack([*gae(*arguments), *vtrace(*arguments, log_ratios)])
    for i in range(width):
        sequences = [x[:, i].tolist() for x in (values, rewards, terminated, valid)]
        ratios = log_ratios[:, i].exp().tolist()
        expected = [*literal.gae(*sequences, gamma, lam), *literal.vtrace(*sequences, gamma, lam, ratios)]
        np.testing.assert_allclose(results[..., i], expected, atol=1e-10)


@cases
def test_on_policy_vtrace_is_gae(seed, steps, width, gamma, lam):
    values, rewards, terminated, valid, _ = draw(seed, steps, width)
    arguments = values, rewards, gamma * (~terminated).double(), valid, lam
    torch.testing.assert_close(on_policy_vtrace(*arguments), gae(*arguments))


def one_agent(*values):
    return torch.tensor(values)[:, None]


@pytest.mark.parametrize("estimator", [gae, on_policy_vtrace])
class TestEpisodeEnds:
    def test_a_truncation_bootstraps_from_the_final_observation(self, estimator):
        values = one_agent(-7.0, 5.0, 100.0, 100.0)
        targets, _ = estimator(
            values, one_agent(1.0, 9.0, 9.0), one_agent(0.9, 0.9, 0.9), one_agent(True, False, True), 0.95
        )
        assert targets[0].item() == pytest.approx(5.5)

    def test_nothing_leaks_past_a_truncation(self, estimator):
        values = one_agent(1.0, 1.0, 100.0, 300.0)
        _, advantages = estimator(values, torch.zeros(3, 1), torch.ones(3, 1), one_agent(True, False, True), 1.0)
        assert advantages[:2].tolist() == [[0], [0]]

    def test_nothing_leaks_past_a_termination(self, estimator):
        values = one_agent(1.0, 100.0, 300.0)
        _, advantages = estimator(values, torch.zeros(2, 1), one_agent(0.0, 1.0), one_agent(True, True), 1.0)
        assert advantages[0].item() == -1

    def test_a_reward_on_the_last_timestep_counts(self, estimator):
        targets, _ = estimator(torch.zeros(3, 1), one_agent(0.0, 1.0), one_agent(0.5, 0.5), one_agent(True, True), 1.0)
        assert targets.tolist() == [[0.5], [1.0]]

    def test_results_carry_no_gradient(self, estimator):
        values = torch.ones(2, 1, requires_grad=True)
        assert not any(x.requires_grad for x in estimator(values, one_agent(1.0), one_agent(0.9), one_agent(True), 1.0))
