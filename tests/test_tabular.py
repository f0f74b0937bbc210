"""The four tabular updates by hand, the exact values, and the cliff lesson."""

import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pytest import approx

import tabular_sarsa_qlearning as tabular
from helpers import ROOT, make_agent, python, quick_run, refusal
from tabular_sarsa_qlearning import Step
from tiny_tasks import TwoRooms

WALK = "SlipperyWalkSeven-v0"
ALGORITHMS = list(tabular.COLOURS)


def agent_for(name, **settings):
    """α = 0.5, γ = 0.9, and a table of zeros but for Q(2, ·) = (10, 4)."""
    settings = {"lr": 0.5, "lr_decay": 1e30, "gamma": 0.9} | settings
    agent = make_agent(tabular, env_name=WALK, algorithm_name=name, **settings)
    agent.tables[:, 2] = 10, 4
    return agent


@pytest.mark.parametrize("name, future", [("q_learning", 10), ("sarsa", 4), ("monte_carlo", 4)])
@pytest.mark.parametrize("terminated", [False, True])
def test_one_update_by_hand_at_a_time_limit_and_at_an_ending(name, future, terminated):
    agent = agent_for(name)
    agent.q[1, 0] = 2
    getattr(tabular, name)(agent, Step(1, 0, 3.0, 2, 1, terminated, done=True))
    assert agent.q[1, 0] == approx(2 + 0.5 * (3 + 0.9 * future * (not terminated) - 2))


def test_n_step_sarsa_waits_and_then_empties_its_window():
    agent = agent_for("sarsa", n_step=2, lr=1)
    tabular.n_step_sarsa(agent, Step(4, 0, 1.0, 3, 0, False, False))
    assert agent.q[4, 0] == 0
    tabular.n_step_sarsa(agent, Step(3, 0, 2.0, 2, 1, False, False))
    assert agent.q[4, 0] == approx(1 + 0.9 * 2 + 0.81 * 4)
    tabular.n_step_sarsa(agent, Step(2, 1, 5.0, 8, 0, True, True))
    assert (agent.q[3, 0], agent.q[2, 1]) == approx((2 + 0.9 * 5, 5)) and not agent.window


def test_n_step_sarsa_with_one_step_is_sarsa(monkeypatch):
    plain, _ = quick_run(tabular, env_name=WALK)
    monkeypatch.setitem(tabular.UPDATES, "sarsa", tabular.n_step_sarsa)
    assert quick_run(tabular, env_name=WALK)[0].q == approx(plain.q) and plain.q.any()


def test_early_stop_turns_the_length_into_a_budget_and_back():
    settings = {"env_name": "TwoRooms-v0", "reward_threshold": 0, "train_steps": None}
    assert quick_run(tabular, **settings, early_stop=True)[1]["steps"] == 200
    assert quick_run(tabular, **settings, early_stop=False, step_budget=500)[1]["steps"] == 500


def test_monte_carlo_counts_the_first_visit_only():
    agent = agent_for("monte_carlo")
    for reward, last in (1.0, False), (2.0, False), (4.0, True):
        tabular.monte_carlo(agent, Step(4, 1, reward, 4, 1, last, last))
    assert agent.q[4, 1] == approx(0.5 * (1 + 0.9 * 2 + 0.81 * 4))


def test_double_q_lets_one_table_choose_and_the_other_score():
    outcomes = set()
    for seed in range(10):
        agent = agent_for("double_q", lr=1, gamma=1, seed=seed)
        agent.tables[:, 2] = [[1, 2], [5, 3]]
        tabular.double_q(agent, Step(1, 0, 0.0, 2, 0, False, False))
        outcomes.add(tuple(agent.tables[:, 1, 0]))
    assert outcomes == {(3, 0), (0, 1)}
    assert agent.values(2) == [3, 2.5]


def test_the_step_size_halves_after_lr_decay_visits():
    agent = agent_for("sarsa", lr=1, lr_decay=1)  # α = 1, 1/2, 1/3: a plain average
    for target in 3, 6, 12:
        agent.move(0, 0, target)
    assert agent.q[0, 0] == approx(7)


def test_sarsa_takes_the_next_action_that_it_learned_from(monkeypatch):
    steps = []
    monkeypatch.setitem(tabular.UPDATES, "sarsa", lambda agent, step: steps.append(step))
    quick_run(tabular, env_name=WALK)
    pairs = [(a, b) for a, b in zip(steps, steps[1:], strict=False) if not a.done]
    assert len(pairs) > 150 and all(a.next_action == b.action for a, b in pairs)


@pytest.mark.parametrize(
    "settings, state, chance_of_0",
    [
        ({"epsilon_start": 0, "epsilon_end": 0}, 1, 0.5),  # a tie
        ({"epsilon_start": 0.4}, 2, 0.8),
        ({"exploration": "boltzmann", "temperature": 6}, 2, math.e / (math.e + 1)),
        ({"exploration": "boltzmann", "temperature": 1e-30}, 2, 1),
    ],
)
def test_exploration(settings, state, chance_of_0):
    agent = agent_for("sarsa", **settings)
    actions = [agent.sample_action(state) for _ in range(4000)]
    assert actions.count(0) / 4000 == approx(chance_of_0, abs=0.025)


def q_star(env_name, gamma):
    return tabular.value_iteration(
        tabular.make_env(make_agent(tabular, env_name=env_name).cfg), gamma
    )


def test_value_iteration_matches_the_known_values():
    book = [0.5637, 0.7630, 0.8449, 0.8892, 0.9220, 0.9515, 0.9806]
    assert q_star(WALK, 0.99).max(axis=1)[1:8] == approx(book, abs=5e-5)
    for gamma, value in (0.9, -7.458134), (0.99, -12.247898), (1, -13):
        assert q_star("CliffWalking-v1", gamma)[36].max() == approx(value)
    assert q_star("CartPole-v1", 0.99) is None


def test_slippery_walk_passes_the_checker_and_slips_as_described():
    env = gym.make(WALK).unwrapped
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    landings = [(env.reset(), env.step(1))[1][0] for _ in range(6000)]
    assert np.bincount(landings)[3:] / 6000 == approx([1 / 6, 1 / 3, 1 / 2], abs=0.02)


def test_every_observation_gets_its_own_row():
    env = tabular.make_env(make_agent(tabular, env_name="Blackjack-v1").cfg)
    assert sorted(map(env.observation, np.ndindex(32, 11, 2))) == list(range(32 * 11 * 2))
    env = tabular.make_env(make_agent(tabular, env_name="MountainCar-v0", bins=4).cfg)
    rows = [env.observation(np.array(state)) for state in ([-0.4, 0.07], [-7, 0.01])]
    assert (env.observation_space.n, rows) == (16, [1 * 4 + 3, 2])
    assert make_agent(tabular, bins=2).cfg.n_states == 2**4


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_finds_the_optimal_walk(name):
    agent, _ = tabular.run(tabular.Config(env_name=WALK, algorithm_name=name))
    assert [agent.predict_action(state) for state in range(1, 8)] == [1] * 7


@pytest.mark.parametrize("name", ["q_learning", "double_q"])
def test_off_policy_learners_find_q_star_while_acting_at_random(name):
    settings = {"env_name": "TwoRoomsFromFive-v0", "gamma": 0.9, "epsilon_end": 1}
    agent, _ = quick_run(tabular, algorithm_name=name, train_steps=2000, **settings)
    assert agent.q_table() == approx(np.array(TwoRooms.Q_STAR), abs=1e-3)


def test_cartpole_is_solved_through_bins():
    _, results = tabular.run(tabular.Config(env_name="CartPole-v1"))
    assert [np.mean(result["test_returns"]) >= 475 for result in results.values()] == [True, True]


def test_the_cliff_lesson_and_loading_it():
    _, results = tabular.main(tabular.Config(out="run"))
    exploring = {name: np.mean(np.array(r["episode_log"])[-200:, 2]) for name, r in results.items()}
    assert (
        results["q_learning"]["test_returns"][0] == -13 > results["sarsa"]["test_returns"][0] > -20
    )
    assert exploring["sarsa"] > exploring["q_learning"] + 10
    assert {path.name for path in Path("run").iterdir()} == {
        "q_learning",
        "sarsa",
        "comparison.png",
    }
    assert np.load("run/sarsa/q_table.npy").shape == (48, 4)
    _, loaded = tabular.main(tabular.Config(load="run"))
    assert all(loaded[name]["test_route"] == results[name]["test_route"] for name in results)
    assert tabular.main(tabular.Config(load="run", algorithm_name="SARSA"))[0].cfg.load.endswith(
        "sarsa"
    )
    assert "already holds a run" in refusal(tabular, "--out run")


@pytest.mark.parametrize("env_name", ["FrozenLake-v1", "Taxi", "Blackjack-v1"])
def test_other_tasks_run_with_names_as_people_type_them(env_name):
    quick_run(tabular, env_name=env_name, algorithm_name="Q-learning, monte_carlo", out="run")
    assert json.loads(Path("run/monte_carlo/result.json").read_text())["steps"] == 200


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--algorithm_name sarsa dqn", "choose from q_learning"),
        ("--exploration softmax", "choose from epsilon_greedy"),
        ("--temperature 2", "--temperature does nothing"),
        ("--exploration boltzmann --epsilon_end 0", "--epsilon_end does nothing"),
        ("--algorithm_name q_learning --n_step 3", "--n_step is for SARSA"),
        ("--bins 4", "--bins is for a Box"),
        ("--lr 2", "--lr must be"),
        ("--env_name Acrobot-v1 --bins 1000", "GiB of RAM"),
    ],
)
def test_refusals(flags, words):
    assert words in refusal(tabular, flags)


def test_it_needs_no_torch_even_when_asked_for_cuda():
    done = python("-X", "importtime", ROOT / "tabular_sarsa_qlearning.py", "--device", "cuda")
    assert done.returncode == 0 and b"a table stays on the CPU" in done.stdout
    assert b"torch" not in done.stderr.split()
