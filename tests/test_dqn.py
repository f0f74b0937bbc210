"""DQN's own parts, against numbers that you can check by hand. Every variant inherits them."""

import math

import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from pytest import approx

import common
import dqn
from helpers import (
    make_agent,
    over,
    quick_run,
    set_outputs,
)


@over("dqn", "per_dqn", "noisy_dqn")
def test_target_takes_the_target_networks_max_and_stops_at_a_terminal_state(script):
    agent = make_agent(script, gamma=0.9)
    set_outputs(agent.policy_net.head, [1.0, 2.0])
    set_outputs(agent.target_net.head, [5.0, 3.0])
    targets = agent.td_target(
        torch.tensor([1.0, -2.0]), torch.randn(2, 4), torch.tensor([0.0, 1.0])
    )
    assert targets.tolist() == approx([1 + 0.9 * 5, -2])
    assert not targets.requires_grad


@over("dqn", "double_dqn", "noisy_dqn")
def test_loss_pairs_each_q_with_its_own_target(script):
    agent = make_agent(script)
    set_outputs(agent.policy_net.head, [1.0, 2.0])
    loss = agent.loss(torch.randn(2, 4), torch.tensor([0, 1]), torch.tensor([0.0, 5.0]))
    assert loss.item() == approx((1**2 + 3**2) / 2)  # broadcast to 2×2, it would be 7.5


def test_target_network_holds_still_and_is_copied_every_so_many_steps():
    agent, seen = make_agent(dqn, target_update=5, update_every=1, batch_size=1, train_steps=30), {}
    for _ in dqn.train(agent.cfg, dqn.make_env(agent.cfg), agent):
        seen[agent.steps] = [
            net.head.weight.clone() for net in (agent.policy_net, agent.target_net)
        ]
    for step in range(5, 31):
        policy, target = seen[step]
        assert torch.equal(target, seen[step - step % 5][0])
        assert torch.equal(target, policy) == (step % 5 == 0)


def test_memory_drops_the_oldest_and_keeps_each_transition_together():
    memory = make_agent(dqn, memory_capacity=5, batch_size=5).memory
    for n in range(8):
        memory.push(np.full(4, n), n, 10 * n, np.full(4, n + 1), n == 6)
    batches = [memory.sample() for _ in range(20)]
    states, actions, rewards, next_states, terminated = map(torch.cat, zip(*batches, strict=True))
    assert set(actions.tolist()) == {3, 4, 5, 6, 7}
    assert (states[:, 0] == actions).all() and (next_states == states + 1).all()
    assert (rewards == 10 * actions).all() and (terminated == (actions == 6)).all()


def test_epsilon_follows_the_notes_and_is_the_chance_of_a_random_action():
    agent = make_agent(dqn, epsilon_start=0.9, epsilon_end=0.1, epsilon_decay=500)
    agent.steps = 500
    assert agent.epsilon() == approx(0.1 + 0.8 / math.e)
    set_outputs(agent.policy_net.head, [1.0, 0.0])
    actions = [agent.sample_action(np.zeros(4)) for _ in range(4000)]
    assert np.mean(actions) == approx(agent.epsilon() / 2, abs=0.02)


@pytest.mark.parametrize("lr, expected", [(1.1e-2, 1e-3 + 1e-2 / math.e), (1e-4, 1e-4)])
def test_learning_rate_falls_toward_its_end_but_never_rises(lr, expected):
    agent, _ = quick_run(dqn, lr=lr, lr_end=1e-3, lr_decay=200, train_steps=200)
    assert agent.optimizer.param_groups[0]["lr"] == approx(expected)


def test_the_decays_follow_the_length_unless_given():
    short, long = (make_agent(dqn, train_steps=steps).cfg for steps in (3000, 30_000))
    assert (long.epsilon_decay, long.lr_decay) == (10 * short.epsilon_decay, 10 * short.lr_decay)
    assert make_agent(dqn, train_steps=30_000, lr_decay=5).cfg.lr_decay == 5


def test_by_episodes_epsilon_follows_them_and_the_learning_rate_the_steps():
    agent, _ = quick_run(dqn, env_name="Treadmill-v0", train_steps=None, train_eps=40)
    assert agent.epsilon() == approx(0.05 + 0.9 * math.exp(-40 / (0.15 * 40)))
    assert agent.learning_rate() == approx(1e-5 + (3e-3 - 1e-5) * math.exp(-120 / 25_000))


def test_a_perfect_controller_scores_500():
    agent = make_agent(dqn)
    agent.predict_action = lambda state: int(state @ [0.1, 0.5, 10, 2] > 0)
    result = dqn.test(agent.cfg, dqn.make_env(agent.cfg), agent)
    assert result["test_returns"] == [500] * 3 and result["solved"]


def test_a_validation_sets_max_q_against_the_discounted_return(monkeypatch, capsys):
    monkeypatch.setattr(dqn.QNetwork, "forward", lambda *_: torch.tensor([7.0]))
    settings = {"gamma": 0.5, "epsilon_start": 0.25, "epsilon_end": 0.25, "train_steps": 7}
    _, result = quick_run(dqn, env_name="Treadmill-v0", **settings)
    row = {"step": 7, "predicted_q": 7, "real_return": 1 + 0.5 + 0.25, "loss": None}
    assert result["lesson"][-1] == row
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "step 0, episode 0: epsilon 0.25, greedy return 3, Q 7, earned 1.75",
        "step 7, episode 2: epsilon 0.25, greedy return 3, Q 7, earned 1.75",
    ]


def test_a_run_opens_with_a_few_lines(capsys):
    dqn.run(dqn.Config(train_steps=5, gamma=0.99, test_eps=1))
    assert capsys.readouterr().out.partition("step 0,")[0].splitlines() == [
        "DQN on CartPole-v1 (states: 4, actions: 2)",
        "Training for 5 steps, on cpu",
        "Settings: --train_steps 5 --gamma 0.99 --test_eps 1",
    ]


def test_each_validation_reports_the_mean_loss_since_the_last(monkeypatch):
    monkeypatch.setattr(dqn.Agent, "learn", lambda agent, *_: torch.tensor(float(agent.steps)))
    _, result = quick_run(dqn, batch_size=10, update_every=4, eval_every=8, train_steps=24)
    assert [row["loss"] for row in result["lesson"]] == [None, (12 + 16) / 2, (20 + 24) / 2]


def test_no_two_episodes_start_alike(monkeypatch):
    cfg = dqn.resolve(dqn.Config(train_steps=200, eval_every=100, eval_eps=2, test_eps=20))
    starts, reset = [], CartPoleEnv.reset

    def recording_reset(env, *, seed=None, options=None):
        state, info = reset(env, seed=seed)
        starts.append(tuple(state))
        return state, info

    monkeypatch.setattr(dqn, "resolve", lambda cfg: cfg)  # whose checks repeat their episodes
    monkeypatch.setattr(CartPoleEnv, "reset", recording_reset)
    dqn.run(cfg)
    assert len(set(starts)) == len(starts) > 60  # in random play, training, validation and test


@pytest.mark.parametrize("eval_eps, played", [(None, 4), (40, 40)])
def test_validation_plays_a_quarter_of_the_steps_unless_told(eval_eps, played, monkeypatch):
    firsts = []
    monkeypatch.setattr(dqn, "measure_lesson", lambda *_: firsts.append(1) or {"predicted_q": 0})
    quick_run(dqn, env_name="Treadmill-v0", train_steps=48, eval_eps=eval_eps)  # 3 steps each
    assert len(firsts) == 2 * played


def test_smooth():
    assert common.smooth([10, 0, 20]) == approx([10, 9, 10.1])
    assert common.smooth([]) == []


def test_a_time_limit_starts_a_new_episode():
    _, result = quick_run(dqn, env_name="Treadmill-v0", train_steps=7)
    assert result["episode_log"] == [(1, 3, 3, 3), (2, 6, 3, 3)]
