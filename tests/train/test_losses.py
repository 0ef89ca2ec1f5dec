"""Expected values are worked out by hand."""

from functools import partial
from math import log

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from prefloop.train import losses
from prefloop.train.schedule import Schedule, balance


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


def test_a_long_document_gets_a_rank_to_itself():
    assert balance([10, 64_000, 30, 20], 2) == [[1], [2, 3, 0]]


def test_margin_soft_labels_ties_and_centring():
    r, zero = tensor([log(3)]), tensor([0.0])
    assert_close(losses.margin_bradley_terry(r + 2, zero, tensor([2.0])), tensor([log(4 / 3)]))
    plain = partial(losses.bradley_terry, m=tensor([1.0]))
    assert_close(losses.softened(plain, r, zero, 0.75), tensor([0.75 * log(4 / 3) + 0.25 * log(4)]))
    assert_close(losses.tie(tensor([log(3), 7.0]), tensor([0.0, 7.0])), tensor([log(16 / 3) / 2, log(2)]))
    assert_close(losses.centring(tensor([3.0, 2.0]), tensor([-3.0, 1.0])), tensor([0.0, 9.0]))
