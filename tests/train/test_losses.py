"""Expected values are worked out by hand."""

from functools import partial
from math import log
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from prefloop.models.passes import TokenGroup
from prefloop.models.sampling.rollouts import Rollout
from prefloop.train import losses
from prefloop.train.engine.schedule import Schedule
from prefloop.train.ppo import Experience
from prefloop.train.rl.on_policy import Rewarded
from prefloop.train.rl.shaping import Shaping, ShapingConfig


def test_strength_scales_the_bradley_terry_loss_and_is_no_margin():
    actual = losses.bradley_terry(tensor([log(3), 0.0]), tensor([0.0, 0.0]), tensor([2.0, 3.0]))
    assert_close(actual, tensor([2 * log(4 / 3), 3 * log(2)]))


def test_dpo():
    assert_close(losses.dpo(tensor([log(3), 5.0]), tensor([-log(3), 5.0]), beta=0.5), tensor([log(4 / 3), log(2)]))


def test_the_reward_lands_on_the_last_token_beside_the_kl_penalty():
    actual = losses.token_rewards(2.0, tensor([-1.0, -2.0]), tensor([-2.0, -1.5]), kl_coef=0.1)
    assert_close(actual, tensor([-0.1, 2.05]))


def test_gae():
    # δ = (0 + 0.9·2 − 1, 1 + 0.9·3 − 2, 4 − 3) = (0.8, 1.7, 1), and γλ = 0.45.
    actual = losses.gae(tensor([0.0, 1.0, 4.0]), tensor([1.0, 2.0, 3.0]), gamma=0.9, lam=0.5)
    assert_close(actual, tensor([0.8 + 0.45 * 2.15, 1.7 + 0.45, 1.0]))


def test_a_response_that_ends_early_takes_nothing_from_the_next_one():
    def rollout(log_ratios, values):
        return Rollout(
            tensor([5] * len(values)), "", True, tensor(log_ratios), torch.zeros(len(values)), tensor([values])
        )

    prompt = SimpleNamespace(id=0, tokens=TokenGroup(tensor([1]), []))
    rollouts = [rollout([2.0], [1.0]), rollout([0.0, -2.0], [7.0, 4.0])]
    values = [rollout.others[0] for rollout in rollouts]
    experience = Experience.of(Rewarded(prompt, rollouts, [5.0, 1.0], kl_coef=0.5), values, gamma=0.5, lam=0.5)
    # r = (5 − 1) and (0, 1 + 1), so δ = (4 − 1) and (0 + 0.5·4 − 7, 2 − 4).
    assert_close(experience.advantages, tensor([3.0, -5 + 0.25 * -2, -2.0]))
    assert_close(experience.returns, tensor([4.0, 1.5, 2.0]))


def test_whitening_and_explained_variance():
    assert_close(losses.whitened(tensor([1.0, 1.0, 7.0, 7.0])), tensor([-1.0, -1.0, 1.0, 1.0]))
    assert losses.whitened(tensor([3.0])) == 0
    assert losses.explained_variance(tensor([1.0, 3.0]), tensor([0.0, 4.0])) == 0.75
    assert losses.explained_variance(tensor([1.0, 3.0]), tensor([2.0, 2.0])) is None


def test_a_score_is_scaled_then_clipped_then_penalised():
    shaping = Shaping(ShapingConfig(reward_scaling="running", reward_clip=1.5, missing_end_penalty=3))
    shaping.observe([8.0, 12.0])
    assert [shaping.shaped(11, True), shaping.shaped(20, True), shaping.shaped(20, False)] == [0.5, 1.5, -1.5]


@given(st.lists(st.lists(st.integers(-50, 50), max_size=5), min_size=1), st.sampled_from([0, 1e8]))
def test_running_scaling_is_by_all_scores_so_far(steps, offset):
    shaping, scores = Shaping(ShapingConfig(reward_scaling="running")), np.concatenate([[0], *steps])
    for step in [[0], *steps]:
        shaping.observe([offset + score for score in step])
    assert shaping.shaped(offset + 3, True) == pytest.approx((3 - scores.mean()) / (scores.std() or 1), abs=1e-5)


@pytest.mark.parametrize(("kl", "factor"), [(6.6, 1.01), (60, 1.02), (0, 0.98), (6, 1)])
def test_the_adaptive_kl_coefficient(kl, factor):
    shaping = Shaping(ShapingConfig(kl_coef=0.2, kl_target=6, kl_horizon=640))
    shaping.adapt(kl, rollouts=64)
    assert shaping.state.kl_coef == pytest.approx(0.2 * factor)


def test_the_policy_loss_clips_only_where_that_is_pessimistic():
    ratios, advantages = tensor([1.5, 1.5, 0.5, 0.5]), tensor([2.0, -2.0, 2.0, -2.0])
    assert_close(losses.clipped_policy(ratios.log(), torch.zeros(4), advantages, 0.2), tensor([-2.4, 3.0, -1.0, 1.6]))


def test_the_value_loss_takes_the_worse_of_the_clipped_and_the_plain_error():
    actual = losses.clipped_value(tensor([1.0, -1.0]), torch.zeros(2), torch.ones(2), 0.2)
    assert_close(actual, tensor([0.8**2 / 2, 2.0]))


@given(st.integers(1, 50), st.integers(1, 60), st.integers(0, 9), st.integers(0, 3))
def test_an_epoch_has_every_group_once(size, batch_size, seed, epoch):
    schedule = Schedule(size, batch_size, seed)
    steps = range(epoch * schedule.steps_per_epoch, (epoch + 1) * schedule.steps_per_epoch)
    assert sorted(index for step in steps for index in schedule.step(step)) == list(range(size))


def test_margin_soft_labels_ties_and_centring():
    r, zero = tensor([log(3)]), tensor([0.0])
    assert_close(losses.margin_bradley_terry(r + 2, zero, tensor([2.0])), tensor([log(4 / 3)]))
    plain = partial(losses.bradley_terry, m=tensor([1.0]))
    assert_close(losses.softened(plain, r, zero, 0.75), tensor([0.75 * log(4 / 3) + 0.25 * log(4)]))
    assert_close(losses.tie(tensor([log(3), 7.0]), tensor([0.0, 7.0])), tensor([log(16 / 3) / 2, log(2)]))
    assert_close(losses.centring(tensor([3.0, 2.0]), tensor([-3.0, 1.0])), tensor([0.0, 9.0]))


def test_simpo():
    # β · (−1 − −2) − γ is log 3, whose σ is 3/4.
    assert_close(losses.simpo(tensor([-1.0]), tensor([-2.0]), beta=2, gamma=2 - log(3)), tensor([log(4 / 3)]))


def test_baselines_within_a_group():
    r = tensor([1.0, 2.0, 6.0])
    assert_close(losses.leave_one_out(r), tensor([-3.0, -1.5, 4.5]))
    assert_close(losses.group_relative(r, scaled=False), tensor([-2.0, -1.0, 3.0]))
    assert_close(losses.group_relative(r), tensor([-2.0, -1.0, 3.0]) / (7**0.5 + 1e-4))
    assert losses.leave_one_out(r[:1]) == losses.group_relative(r[:1]) == 0


def test_two_clipping_bounds_and_the_sequence_level_ratio():
    rho, advantages = tensor([1.5, 1.5, 0.5, 0.5]), tensor([1.0, -1.0, 1.0, -1.0])
    assert_close(losses.clipped_surrogate(rho.log(), advantages, 0.2, 0.28), tensor([-1.28, 1.5, -0.5, 0.8]))
    assert_close(losses.sequence_level(tensor([2.0, 8.0, 3.0]).log(), [2, 1]).exp(), tensor([4.0, 4.0, 3.0]))


def test_the_kl_penalty_has_the_mean_and_the_gradient_of_the_kl():
    logits, old, ref = tensor([0.3, -1.0, 0.5], requires_grad=True), tensor([0.2, 0.5, 0.3]), tensor([0.6, 0.1, 0.3])
    log_pi = logits.log_softmax(0)
    estimate = (old * losses.kl_penalty(log_pi, old.log(), ref.log())).sum()
    exact = (log_pi.exp() * (log_pi - ref.log())).sum()
    assert_close(estimate, exact)
    assert_close(*(torch.autograd.grad(value, logits, retain_graph=True) for value in (estimate, exact)))
