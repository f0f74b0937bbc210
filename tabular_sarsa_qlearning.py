"""SARSA and Q-learning: two ways to fill in a table of Q values, and why they differ.

Both move Q(s, a) a little toward the reward plus the value of what comes next.
Q-learning values the best next action, so it learns the shortest path, along the cliff's edge.
SARSA values the action that it really takes next, slips included, so it learns to keep away.

    Q-learning    Q(s, a) ← Q(s, a) + α (r + γ max_a' Q(s', a') − Q(s, a))
    SARSA         Q(s, a) ← Q(s, a) + α (r + γ Q(s', a') − Q(s, a))

Sutton and Barto, "Reinforcement Learning: An Introduction", chapters 5 to 7.

    python tabular_sarsa_qlearning.py --env_name CliffWalking-v1
"""

import copy
import io
import json
import math
import random
import re
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from gymnasium import spaces
from gymnasium.envs.toy_text.utils import categorical_sample
from matplotlib.axes import Axes
from matplotlib.font_manager import get_font_names

import common
from common import BY_TASK, Count, Decay, Fraction, Positive, Seed, Share

# %% Config


class Config(common.Settings):
    """Train each algorithm, test its last policy, save a run folder for each, and compare them."""

    script = "tabular_sarsa_qlearning"
    algorithm_name: str = "q_learning sarsa"  # one or more; also monte_carlo, double_q
    env_name: str = "CliffWalking-v1"  # a task with discrete actions
    device: str = "cpu"  # a table always stays on the CPU
    seed: Seed = 1  # the same seed gives the same run
    # BY_TASK means: as TASK_DEFAULTS says, further down. A value written here replaces that.
    train_steps: Count = BY_TASK  # train for exactly this many environment steps
    gamma: Fraction = BY_TASK  # discount factor
    lr: Annotated[float, 1e-30, 1] = 0.5  # step size alpha on the first visit of a state and action
    lr_decay: Positive = BY_TASK  # visits that alpha takes to halve; 1e9 keeps it constant
    q_init: float = BY_TASK  # every Q at the start; a high one makes the untried look good
    exploration: str = "epsilon_greedy"  # epsilon_greedy or boltzmann
    epsilon_start: Fraction = BY_TASK  # chance of a random action at the start
    epsilon_end: Fraction = 0.1  # chance of a random action in the long run
    epsilon_decay: Decay = BY_TASK  # steps that epsilon takes to fall 63% of the way
    temperature: Positive = 1.0  # for boltzmann: high explores, low is nearly greedy
    n_step: Count = 1  # rewards that SARSA adds up before bootstrapping
    bins: Count | None = None  # for each number in a Box (default: 8; integers get a row each)
    early_stop: bool | None = None  # stop once solved (default: only with --step_budget)


# %% Agent


class Agent:
    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.steps = 0  # environment steps so far
        self.episodes = 0
        n_tables = 2 if cfg.algorithm_name == "double_q" else 1
        self.tables = np.full((n_tables, cfg.n_states, cfg.n_actions), float(cfg.q_init))
        self.visits = np.zeros(self.tables.shape, np.int64)
        self.q = self.tables[0]  # the table, (n_states, n_actions). Only Double Q has a second
        self.window: deque[Step] = deque()  # for methods that wait for more than one reward

    def q_table(self) -> np.ndarray:
        return self.tables.mean(axis=0)

    def values(self, state: int) -> list[float]:
        """Q(s, ·). Double Q-learning acts on the mean of its two tables."""
        if len(self.tables) == 2:
            return self.tables[:, state].mean(axis=0).tolist()
        return self.q[state].tolist()

    def epsilon(self) -> float:
        start, end, decay = self.cfg.epsilon_start, self.cfg.epsilon_end, self.cfg.epsilon_decay
        elapsed = self.episodes if isinstance(decay, common.Episodes) else self.steps
        return end + (start - end) * math.exp(-elapsed / decay)

    def sample_action(self, state: int) -> int:
        """The behaviour policy: the action to take while training."""
        values = self.values(state)
        if self.cfg.exploration == "boltzmann":
            # π(a) ∝ exp(Q(s, a) / T). Taking off the largest Q changes nothing but cannot overflow.
            weights = [math.exp((value - max(values)) / self.cfg.temperature) for value in values]
            return random.choices(range(self.cfg.n_actions), weights)[0]
        if random.random() < self.epsilon():
            return random.randrange(self.cfg.n_actions)
        return random_argmax(values)

    def predict_action(self, state: int) -> int:
        """The greedy action."""
        values = self.values(state)
        return values.index(max(values))

    def move(self, state: int, action: int, target: float, table: int = 0) -> None:
        # Q(s, a) ← Q(s, a) + α (target − Q(s, a)). α shrinks with the visits, to average out luck.
        cell = table, state, action
        alpha = self.cfg.lr / (1 + self.visits[cell] / self.cfg.lr_decay)
        self.tables[cell] += alpha * (target - self.tables[cell])
        self.visits[cell] += 1


def random_argmax(values: list[float]) -> int:
    """Break ties at random, or a fresh table would always choose action 0."""
    best = max(values)
    return random.choice([action for action, value in enumerate(values) if value == best])


# %% Q-learning and SARSA. They differ in one line.


@dataclass
class Step:
    state: int
    action: int
    reward: float
    next_state: int
    next_action: int
    terminated: bool  # the task is over, so nothing comes after s'
    done: bool  # terminated, or cut off by the step limit


def q_learning(agent: Agent, step: Step) -> None:
    # target = r + γ max_a' Q(s', a'): the best next action, whatever we then do (off-policy)
    future = agent.q[step.next_state].max()
    target = step.reward + agent.cfg.gamma * (1 - step.terminated) * future
    agent.move(step.state, step.action, target)


def sarsa(agent: Agent, step: Step) -> None:
    # target = r + γ Q(s', a'): the next action that we do take, slips and all (on-policy)
    future = agent.q[step.next_state, step.next_action]
    target = step.reward + agent.cfg.gamma * (1 - step.terminated) * future
    agent.move(step.state, step.action, target)


# %% Training


def train(cfg: Config, env: gym.Env, agent: Agent, update: Callable) -> Iterator[dict]:
    last_step = cfg.train_steps or cfg.step_budget or math.inf
    while agent.steps < last_step and agent.episodes != cfg.train_eps:
        state, _ = env.reset()
        action = agent.sample_action(state)
        done = False
        while agent.steps < last_step and not done:
            next_state, reward, terminated, truncated, info = env.step(action)
            next_action = agent.sample_action(next_state)  # a' is drawn once, and then it is taken
            done = terminated or truncated
            step = Step(state, action, float(reward), next_state, next_action, terminated, done)
            update(agent, step)
            state = next_state
            action = next_action
            agent.steps += 1
            agent.episodes += done
            yield info  # to `train_and_record`, which keeps the curves


# %% Three more methods


def n_step_sarsa(agent: Agent, step: Step) -> None:
    # target = r₀ + γ r₁ + … + γⁿ Q(sₙ, aₙ), with fewer rewards at the end of an episode
    agent.window.append(step)
    future = 0 if step.terminated else agent.q[step.next_state, step.next_action]
    while len(agent.window) == agent.cfg.n_step or (agent.window and step.done):
        target = future
        for waiting in reversed(agent.window):
            target = waiting.reward + agent.cfg.gamma * target
        oldest = agent.window.popleft()
        agent.move(oldest.state, oldest.action, target)


def monte_carlo(agent: Agent, step: Step) -> None:
    # target = r₀ + γ r₁ + γ² r₂ + …, from the first visit of (s, a) to the end of the episode
    agent.window.append(step)
    if not step.done:
        return
    # A step limit hides the rest of the return. Counting that as 0 would bias it.
    target = 0 if step.terminated else agent.q[step.next_state, step.next_action]
    first_visits = {}
    while agent.window:  # backwards, so the first visit is written last
        latest = agent.window.pop()
        target = latest.reward + agent.cfg.gamma * target
        first_visits[latest.state, latest.action] = target
    for (state, action), target in first_visits.items():
        agent.move(state, action, target)


def double_q(agent: Agent, step: Step) -> None:
    # target = r + γ Q₂(s', argmax_a' Q₁(s', a')), where a coin picks which table is Q₁
    chooser = random.randrange(2)
    best = random_argmax(agent.tables[chooser, step.next_state].tolist())
    future = agent.tables[1 - chooser, step.next_state, best]
    target = step.reward + agent.cfg.gamma * (1 - step.terminated) * future
    agent.move(step.state, step.action, target, table=chooser)


# ==================================================================================================
# That is all five methods. Next: this script's defaults, how it sees a task, and what it draws.
# ==================================================================================================

# %% Defaults and checks

UPDATES = {update.__name__: update for update in (q_learning, sarsa, monte_carlo, double_q)}
# A task's row beats the "*" row, and a flag beats both. Share(0.05) is a twentieth of the run.
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "*": {
        "train_steps": 300_000, "eval_every": Share(0.05), "gamma": 0.99, "lr_decay": 100,
        "q_init": 0, "epsilon_start": 1, "epsilon_decay": Share(0.2),
    },
    "CliffWalking-v1": {
        "train_steps": 20_000, "gamma": 1, "epsilon_start": 0.1,
        "reward_threshold": -13, "ep_max_steps": 200,
    },
    # One bin holds states of different worth, so this table never settles: stop while it is good.
    "CartPole-v1": {
        "step_budget": 1_000_000, "eval_every": 2000, "q_init": 100, "epsilon_start": 0.1,
    },
    # Luck outweighs the gap between the actions in these two, so α must shrink sooner.
    "SlipperyWalkSeven-v0": {"train_steps": 100_000, "lr_decay": 10, "epsilon_decay": Share(0.5)},
    "Blackjack-v1": {"lr_decay": 2},
}  # fmt: skip
TASK_DEFAULTS["CartPole-v0"] = TASK_DEFAULTS["CartPole-v1"]
# For each observation: the range that its bins cover, and their number.
CARTPOLE_GRID = [(-2.4, 2.4, 3), (-1.5, 1.5, 3), (-0.21, 0.21, 8), (-2.0, 2.0, 8)]


def check_settings(cfg: Config) -> None:
    ways = ["epsilon_greedy", "boltzmann"]
    cfg.fill_in(exploration=common.choices("exploration", cfg.exploration, ways)[0])
    if cfg.device != "cpu":
        print(f"note: a table stays on the CPU, so --device {cfg.device} changes nothing")
    cfg.fill_in(device="cpu")
    if cfg.early_stop and cfg.train_steps and not (cfg.load or "train_steps" in common.chosen(cfg)):
        cfg.fill_in(step_budget=cfg.train_steps, train_steps=None)
    if cfg.early_stop and not (cfg.step_budget or cfg.load):
        print("note: an exact length beats --early_stop; give --step_budget to stop once solved")


# %% How it sees a task


class SlipperyWalk(gym.Env):
    """Seven cells between two ends. The right end pays 1, and half of all moves slip.

    From Morales, "Grokking Deep Reinforcement Learning". Action 0 is left and 1 is right.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Discrete(9)
        self.action_space = spaces.Discrete(2)
        # P[s][a] lists (probability, s', r, terminated), as in gymnasium's own small tasks.
        self.P = {s: {0: self.outcomes(s, -1), 1: self.outcomes(s, +1)} for s in range(9)}

    @staticmethod
    def outcomes(state: int, move: int) -> list[tuple[float, int, float, bool]]:
        if state in (0, 8):
            return [(1.0, state, 0.0, True)]
        landings = (1 / 2, state + move), (1 / 3, state), (1 / 6, state - move)
        return [(chance, cell, float(cell == 8), cell in (0, 8)) for chance, cell in landings]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.state = 4
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        outcomes = self.P[self.state][action]
        drawn = categorical_sample([o[0] for o in outcomes], self.np_random)
        _, self.state, reward, terminated = outcomes[drawn]
        return self.state, reward, terminated, False, {}


if "SlipperyWalkSeven-v0" not in gym.registry:  # a notebook cell may run twice
    gym.register("SlipperyWalkSeven-v0", cast(Any, SlipperyWalk), max_episode_steps=100)

Numbering = tuple[int, Callable[[Any], int]]  # how many rows, and which one a value belongs in


def number_integers(low: int, count: int) -> Numbering:
    def row(value: int) -> int:
        if not low <= value < low + count:
            common.refuse(f"the task showed {value}, outside its observation_space; widen that")
        return int(value) - low

    return count, row


def number_bins(low: float, high: float, bins: int) -> Numbering:
    width = (high - low) / bins or 1
    return bins, lambda value: min(max(int((value - low) / width), 0), bins - 1)


def number_states(space: Any, cfg: Config) -> Numbering:
    """A row of the table for each value of a finite space, or for each bin of a continuous one."""
    if isinstance(space, spaces.Discrete):
        return number_integers(int(space.start), int(space.n))
    if isinstance(space, spaces.Tuple | spaces.Dict):
        inner = space.values() if isinstance(space, spaces.Dict) else space
        parts = [number_states(part, cfg) for part in inner]
    elif isinstance(space, spaces.MultiDiscrete):
        parts = list(
            map(number_integers, space.start.ravel().tolist(), space.nvec.ravel().tolist())
        )
    elif isinstance(space, spaces.MultiBinary):
        parts = [number_integers(0, 2)] * spaces.flatdim(space)
    elif isinstance(space, spaces.Box) and cfg.env_name.startswith("CartPole"):
        parts = [number_bins(*axis) for axis in CARTPOLE_GRID]
    elif isinstance(space, spaces.Box) and space.is_bounded():
        bounds = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
        if cfg.bins or np.issubdtype(space.dtype, np.floating):
            parts = [number_bins(low, high, cfg.bins or 8) for low, high in bounds]
        else:
            parts = [number_integers(low, high - low + 1) for low, high in bounds]
    else:
        common.refuse(f"--env_name {cfg.env_name} has observations with no finite grid; use dqn.py")

    def row(observation: Any) -> int:
        if isinstance(observation, dict):
            observation = [observation[key] for key in space]
        elif not isinstance(space, spaces.Tuple):
            observation = np.ravel(observation).tolist()
        number = 0
        for (size, digit), value in zip(parts, observation, strict=True):
            number = number * size + digit(value)  # each part is one digit of the row's number
        return number

    return math.prod(size for size, _ in parts), row


def make_env(cfg: Config, render_mode: str | None = None) -> gym.Env:
    """The task, with states and actions both counted from 0."""
    task = Task(cfg, render_mode)
    if not isinstance(task.action_space, spaces.Discrete):
        kind = type(task.action_space).__name__
        common.refuse(f"{cfg.env_name} has {kind} actions, but max Q needs Discrete ones")
    n_states, row = number_states(task.observation_space, cfg)
    common.check_fits_in_ram({"--bins, --env_name": 96 * n_states * int(task.action_space.n)})
    return gym.wrappers.TransformObservation(task, row, spaces.Discrete(n_states))


# %% What it measures and draws


def value_iteration(env: gym.Env, gamma: float) -> np.ndarray | None:
    """The exact Q*, where the task shows its model. It marks the learners; they never see it."""
    model = getattr(env.unwrapped, "P", None)
    q = np.zeros((spaces.flatdim(env.observation_space), spaces.flatdim(env.action_space)))
    if not isinstance(model, dict) or len(model) != len(q):
        return None
    rows = [(s, a, *outcome) for s in model for a in model[s] for outcome in model[s][a]]
    s, a, chance, next_s, reward, terminated = map(np.array, zip(*rows, strict=True))
    s, a, next_s = s - s.min(), a - a.min(), next_s - s.min()
    for _ in range(20_000):
        # Q(s, a) ← Σ P(s', r | s, a) (r + γ max_a' Q(s', a'))
        backups = chance * (reward + gamma * (1 - terminated) * q.max(axis=1)[next_s])
        previous, q = q, np.zeros_like(q)
        np.add.at(q, (s, a), backups)
        if np.abs(q - previous).max() < 1e-10:
            return q
    return None  # at γ = 1 a value can be infinite


Run = tuple[Agent, dict[str, Any]]
COLOURS = {"q_learning": "C1", "sarsa": "C4", "monte_carlo": "C0", "double_q": "C2"}
# Each action's (east, north), in the tasks that are a grid.
MOVES = {
    "CliffWalkingEnv": [(0, 1), (1, 0), (0, -1), (-1, 0)],
    "FrozenLakeEnv": [(-1, 0), (0, -1), (1, 0), (0, 1)],
}


def plot_grid(ax: Axes, task: Any, agent: Agent, result: dict[str, Any]) -> None:
    """Each cell's value and greedy action, and the route that they add up to."""
    name, q = agent.cfg.algorithm_name, agent.q_table()
    height, width = task.desc.shape if hasattr(task, "desc") else task.shape
    outcomes = [outcome for cell in task.P.values() for move in cell.values() for outcome in move]
    walkable = {cell for _, cell, _, terminated in outcomes if not terminated}
    goals = {cell for _, cell, reward, terminated in outcomes if terminated and reward}
    for cell in range(len(q)):
        row, column = divmod(cell, width)
        if cell in walkable:
            east, north = 0.22 * np.array(MOVES[type(task).__name__][q[cell].argmax()])
            arrow = {
                "head_width": 0.14,
                "color": "black",
                "length_includes_head": True,
                "zorder": 3,
            }
            ax.arrow(column - east, row - 0.15 + north, 2 * east, -2 * north, **arrow)
            value = f"{q[cell].max():.{0 if np.abs(q).max() > 5 else 2}f}"
            ax.text(column, row + 0.4, value, ha="center", fontsize=8)
        elif cell in goals:
            ax.text(column, row + 0.3, "goal", ha="center")
        else:
            ax.fill_between([column - 0.5, column + 0.5], row - 0.5, row + 0.5, color="0.3")
    rows, columns = np.divmod(result["test_route"], width)
    ax.plot(columns, rows - 0.15, color=COLOURS[name], linewidth=9, alpha=0.45)
    ax.vlines(np.arange(width + 1) - 0.5, -0.5, height - 0.5, color="0.8", zorder=0)
    ax.hlines(np.arange(height + 1) - 0.5, -0.5, width - 0.5, color="0.8", zorder=0)
    title = f"{name}: this greedy route earns {result['test_returns'][-1]:g}"
    ax.set_title(f"{title}\n(arrow: best action; number: its Q; dark: a fall)")
    ax.set(aspect="equal", ylim=(height - 0.4, -0.6))
    ax.set_axis_off()


def plot_curves(axes: list[Axes], runs: list[Run]) -> None:
    training, greedy, *error = axes
    for agent, result in runs:
        name = agent.cfg.algorithm_name
        returns = [total for _, _, total, _ in result["episode_log"]]
        smoothed = common.smooth(returns, max(0.9, 1 - 50 / (len(returns) + 1)))  # more if long
        if len(runs) == 1:
            training.plot(returns, color=COLOURS[name], alpha=0.2)
        training.plot(smoothed, color=COLOURS[name], label=name)
        greedy.plot(*np.reshape(result["validation"], (-1, 2)).T, ".-", color=COLOURS[name])
        mean = np.mean(result["test_returns"])
        label = f"test: {mean:.4g}"
        greedy.plot(result["best_step"], mean, "*", markersize=14, color=COLOURS[name], label=label)
        for ax in error:
            ax.plot(*np.reshape(result["q_error"], (-1, 2)).T, color=COLOURS[name])
    training.set(title="Earned while exploring (smoothed)", xlabel="episode", ylabel="return")
    if agent.cfg.env_name == "CliffWalking-v1" and smoothed and smoothed[-1] > -100:
        training.set_ylim(-100, 0)  # the first few episodes would flatten all the others
    greedy.set(title="Earned by the greedy policy", xlabel="step")
    for ax in error:
        ax.set(title="Mean |Q − Q*| over visited pairs", xlabel="step", ylim=(0, None))
    for ax in axes:
        ax.locator_params(nbins=4)
    for ax in training, greedy:
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=2, frameon=False)


# ==================================================================================================
# The rest is housekeeping, much as in dqn.py: it checks, tests, saves and draws a run.
# ==================================================================================================

# %% The task


class Task(gym.Wrapper):
    """The registered task, with our step limit. An episode's last info holds all its rewards."""

    def __init__(self, cfg: Config, render_mode: str | None = None) -> None:
        options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
        super().__init__(
            gym.make(cfg.env_name, cfg.ep_max_steps, **options, **cfg.env_kwargs or {})
        )
        self.first_action = int(getattr(self.action_space, "start", 0))

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.rewards: list[float] = []
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        state, reward, terminated, truncated, info = self.env.step(self.first_action + action)
        self.rewards.append(common.finite(float(reward), "a reward"))
        if terminated or truncated:
            ending = {"terminated": terminated, "cut_off": not terminated}
            info = info | ending | {"episode_rewards": self.rewards}
        return state, self.rewards[-1], bool(terminated), bool(truncated), info


def check_task(cfg: Config) -> None:
    """Try one step, so that a task which cannot work is refused before any training."""
    cure = "check --env_kwargs" if cfg.env_kwargs else "install what it needs, or pick another"
    with common.refusing(f"{cfg.env_name} does not start", cure):
        env = Task(cfg).env
    cure = """unlike in the old gym API, reset(seed=, options=) must return (observation, info), and
        step (observation, reward, terminated, truncated, info)"""
    with env, common.refusing(f"{cfg.env_name} fails on its first step", cure):
        _, _ = env.reset(seed=0)
        _, _, _, _, _ = env.step(env.action_space.sample())
    if cfg.render and "human" not in env.metadata.get("render_modes", []):
        common.refuse(f"--render: {cfg.env_name} cannot draw itself; leave the flag out")


def resolve(cfg: Config) -> Config:
    """The settings as a run would use them, or a one-line refusal."""
    names = common.choices("algorithm_name", cfg.algorithm_name, list(UPDATES))
    if "algorithm_name" in common.chosen(cfg):
        cfg = copy.replace(cfg, algorithm_name=" ".join(names))
    cfg = common.check_config(cfg, TASK_DEFAULTS)
    with warnings.catch_warnings(action="ignore"):  # the run's own copy of the task will give them
        check_task(cfg)
        with make_env(cfg) as env:
            cfg.n_states = spaces.flatdim(env.observation_space)
            cfg.n_actions = spaces.flatdim(env.action_space)
        check_settings(cfg)
    return cfg


# %% Testing


def play(agent: Agent, env: gym.Env, purpose: str, count: int) -> Iterator[tuple[list, list, bool]]:
    """Greedy episodes, as (states, rewards, cut off). Each purpose has its own seeds."""
    for seed in common.episode_seeds(agent.cfg, purpose, count):
        state, info = env.reset(seed=seed)
        states = [state]
        while "episode_rewards" not in info:
            state, _, _, _, info = env.step(agent.predict_action(state))
            states.append(state)
        yield states, info["episode_rewards"], info["cut_off"]


def noise_of(returns: list[float]) -> float:
    """Two standard errors: how far the mean of these returns may be from the true one."""
    return 2 * float(np.std(returns)) / math.sqrt(len(returns))


def is_solved(cfg: Config, score: float, cut_off: int) -> bool | None:
    """None if there is no threshold, or if our step limit cut episodes short of their end."""
    if cfg.reward_threshold is None or (cut_off and not cfg.limit_is_fair):
        return None
    return score >= cfg.reward_threshold or math.isclose(score, cfg.reward_threshold, rel_tol=1e-6)


def test(cfg: Config, env: gym.Env, agent: Agent, purpose: str = "test") -> dict[str, Any]:
    started = time.perf_counter()
    returns, cut_off = [], 0
    for route, rewards, was_cut in play(agent, env, purpose, cfg.test_eps):
        returns.append(sum(rewards))
        cut_off += was_cut
    return {
        "test_returns": returns,
        "test_cut_off": cut_off,
        "test_route": route,
        "solved": is_solved(cfg, float(np.mean(returns)), cut_off),
        "test_seconds": time.perf_counter() - started,
    }


def validate(agent: Agent, env: gym.Env, result: dict[str, Any], q_star: np.ndarray | None) -> bool:
    """Play greedily for a quarter as many steps as were trained. Returns whether that is solved."""
    cfg, started = agent.cfg, time.perf_counter()
    may_stop = cfg.step_budget and cfg.early_stop is not False
    returns, played, cut_off = [], 0, 0
    for _, rewards, was_cut in play(agent, env, f"validation {agent.steps}", cfg.eval_eps or 100):
        returns.append(sum(rewards))
        played += len(rewards)
        cut_off += was_cut
        solved = is_solved(cfg, float(np.mean(returns)) - noise_of(returns), cut_off)
        if played >= cfg.eval_every / 4 and not (cfg.eval_eps or (may_stop and solved)):
            break
    result["validation"].append((agent.steps, float(np.mean(returns))))
    if q_star is not None:  # the mean |Q − Q*|, over what has been learned about so far
        gaps = np.abs(agent.q_table() - q_star)[agent.visits.any(axis=0)]
        result["q_error"].append((agent.steps, float(gaps.sum() / max(len(gaps), 1))))
    if solved:
        result["solved_at_step"] = result["solved_at_step"] or agent.steps
    result["validation_seconds"] += time.perf_counter() - started
    return bool(solved and may_stop)


# %% Keeping the record


def train_and_record(agent: Agent, env: gym.Env, validation_env: gym.Env, result: dict) -> str:
    """Run `train`, log its episodes, and check in now and then. Returns why it stopped."""
    cfg, log = agent.cfg, result["episode_log"]
    started = time.perf_counter() - result["train_seconds"]
    q_star = value_iteration(env, cfg.gamma)
    update = UPDATES[cfg.algorithm_name]
    if update is sarsa and cfg.n_step > 1:
        update = n_step_sarsa
    interval = cfg.eval_every or 5000

    def check_in() -> bool:
        solved = cfg.eval_every and validate(agent, validation_env, result, q_star)
        result["train_seconds"] = time.perf_counter() - started
        # Saving waits if it has taken 4% of the time, as a huge log saved often would.
        if result["save_seconds"] < 0.2 + 0.04 * result["train_seconds"]:
            save(agent, result)
        print(f"step {agent.steps}, episode {agent.episodes}", flush=True)
        return bool(solved and cfg.step_budget)

    env.reset(seed=common.episode_seeds(cfg, f"training {agent.steps}", 1)[0])  # only once
    try:
        for info in train(cfg, env, agent, update):
            if rewards := info.get("episode_rewards"):
                log.append((len(log) + 1, agent.steps, sum(rewards), len(rewards)))
            if agent.steps % interval == 0 and check_in():
                return "validation"
        if agent.steps % interval and check_in():
            return "validation"
    except KeyboardInterrupt:
        return "Ctrl-C"
    return "the step budget" if cfg.step_budget else "the length asked for"


def save(agent: Agent, result: dict[str, Any]) -> None:
    started = time.perf_counter()
    result |= common.describe(agent.cfg)
    if agent.cfg.trains:  # the policy kept is the last
        result |= {"steps": agent.steps, "best_step": agent.steps}
        result["episodes"] = len(result["episode_log"])
    np.save(table := io.BytesIO(), agent.q_table())
    np.savez(learner := io.BytesIO(), tables=agent.tables, visits=agent.visits)
    rows = [("episode", "step", "return", "length"), *result["episode_log"]]
    log = "".join(f"{','.join(map(str, row))}\r\n" for row in rows)
    encode = json.JSONEncoder(default=repr, skipkeys=True).encode
    keys = ",\n".join(f' "{key}": {encode(value)}' for key, value in result.items())
    files = {"result.json": f"{{\n{keys}\n}}\n".encode(), "q_table.npy": table.getvalue()}
    files["learner.npz"] = learner.getvalue()
    if agent.cfg.out:
        write_files(agent.cfg.out, files | {"episodes.csv": log.encode()})
    result["save_seconds"] += time.perf_counter() - started


def write_files(folder: str, files: dict[str, bytes]) -> None:
    """Write all under other names and then rename, so that no death can leave half a file."""
    with common.refusing(f"cannot save in {folder}", "make room; what it held is still whole"):
        for name, data in files.items():
            Path(folder, f"{name}.part").write_bytes(data)
        for name in files:
            Path(folder, f"{name}.part").replace(Path(folder, name))


def load(cfg: Config, agent: Agent) -> None:
    path = Path(str(cfg.load), "q_table.npy")
    with common.refusing(f"--load: {path} is missing or damaged", "train that run again"):
        agent.tables[:] = np.load(path).reshape(agent.q.shape)
    path = path.with_name("learner.npz")
    if cfg.saved["format"] > 1:  # format 1 has only the mean table, so α starts afresh
        with common.refusing(f"--load: {path} is missing or damaged", "train that run again"):
            learner = np.load(io.BytesIO(path.read_bytes()))
            agent.tables[:] = learner["tables"]
            agent.visits[:] = learner["visits"]
    agent.steps, agent.episodes = cfg.saved["steps"], len(cfg.saved["episode_log"])


# %% Plotting


def style() -> Any:
    """Seaborn's white grid, in the user's own fonts, with Greek and any Chinese ones."""
    chinese = sorted(filter(re.compile("CJK|Hei|PingFang|Source Han").search, get_font_names()))
    fonts = {"font.family": [*plt.rcParams["font.family"], "DejaVu Sans", *chinese]}
    return sns.axes_style("whitegrid", fonts | {"font.sans-serif": plt.rcParams["font.sans-serif"]})


def plot(runs: list[Run], path: Path, show: bool) -> None:
    cfg = runs[0][0].cfg
    with make_env(cfg) as env:
        task: Any = env.unwrapped
    grid = type(task).__name__ in MOVES and (cfg.n_states, cfg.n_actions) == (len(task.P), 4)
    rows_of_maps = [runs[first : first + 2] for first in range(0, len(runs), 2)] if grid else []
    with style():
        figure = plt.figure(figsize=(12, 4 + 3.5 * len(rows_of_maps)), layout="constrained")
        figure.suptitle(f"{cfg.env_name}, seed {cfg.seed}", parse_math=False)
        top, *below = figure.subfigures(1 + len(rows_of_maps), squeeze=False).flat
        plot_curves(list(top.subplots(1, 3 if runs[0][1]["q_error"] else 2)), runs)
        for row, pair in zip(below, rows_of_maps, strict=True):
            for place, each in enumerate(pair, start=1):
                plot_grid(row.add_subplot(1, len(pair), place), task, *each)
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
        write_files(str(path.parent), {path.name: picture.getvalue()})
        if show and plt.isinteractive():  # in a notebook
            plt.show()
        else:
            plt.close(figure)


# %% A whole run


def run_one(cfg: Config) -> Run:
    """Train or load one algorithm, then test and save it."""
    common.all_seed(cfg.seed)
    agent = Agent(cfg)
    result: dict = {"episode_log": [], "validation": [], "q_error": [], "solved_at_step": None}
    result |= {"train_seconds": 0, "validation_seconds": 0, "save_seconds": 0} | cfg.saved
    if cfg.load:
        load(cfg, agent)
    print(f"{cfg.algorithm_name} on {common.opening(cfg)}")
    with make_env(cfg) as env:
        if cfg.trains:
            result["stopped_by"] = "an interruption"  # true if a save along the way is the last
            with make_env(cfg) if cfg.eval_every else nullcontext(env) as validation_env:
                result["stopped_by"] = train_and_record(agent, env, validation_env, result)
            save(agent, result)
        result |= test(cfg, env, agent)
    save(agent, result)
    return agent, result


def run_each(cfg: Config) -> list[Run]:
    """A run for each algorithm. Several go into a folder each, inside cfg.out."""
    folder = Path(cfg.load or ".").expanduser()
    names = [name for name in UPDATES if cfg.load and (folder / name / "result.json").exists()]
    for name in UPDATES.keys() - names if names else ():
        if (folder / name).is_dir():
            print(f"note: {name} was never started there; train it with --algorithm_name {name}")
    if names and "algorithm_name" in common.chosen(cfg):
        names = common.choices("algorithm_name", cfg.algorithm_name, names)
    configs = [resolve(copy.replace(cfg, algorithm_name=n, load=folder / n)) for n in names]
    whole = copy.copy(configs[0]) if configs else resolve(cfg)
    configs = configs or [
        copy.replace(whole, algorithm_name=n) for n in whole.algorithm_name.split()
    ]
    if whole.out or any(each.trains for each in configs):
        common.claim_folder(whole)
        configs[0].fill_in(out=whole.out)
    if whole.out and len(configs) > 1:
        Path(whole.out, "episodes.csv").unlink()  # each claims a folder of its own instead
        for each in configs:
            each.fill_in(out=str(Path(whole.out, each.algorithm_name)))
            common.claim_folder(each)
    runs = []
    for each in configs:
        runs.append(run_one(each))
        if each.trains and runs[-1][1]["stopped_by"] == "Ctrl-C":
            break
    return runs


def agents_and_results(runs: list[Run]) -> tuple[Any, Any]:
    """(agent, result). For several algorithms, each of the two is a dict by name."""
    if len(runs) == 1:
        return runs[0]
    agents = {agent.cfg.algorithm_name: agent for agent, _ in runs}
    return agents, {agent.cfg.algorithm_name: result for agent, result in runs}


def run(cfg: Config) -> tuple[Any, Any]:
    """Train or load, then test and save. This is `main` without the figure and the summary."""
    return agents_and_results(run_each(cfg))


def summarise(cfg: Config, result: dict[str, Any]) -> None:
    returns, threshold = result["test_returns"], cfg.reward_threshold
    mean, deviation = np.mean(returns), np.std(returns)
    print(f"\n{cfg.algorithm_name}: {result['steps']} steps, stopped by {result['stopped_by']}.")
    if recent := [total for _, _, total, _ in result["episode_log"][-100:]]:
        print(f"While exploring: mean {np.mean(recent):.4g} in the last {len(recent)} episodes.")
    print(f"Test mean {mean:.6g} ± {deviation:.3g} over {len(returns)} episodes.")
    if result["test_cut_off"]:
        print(f"{result['test_cut_off']} of them lasted the full {cfg.ep_max_steps} steps.")
    if result["solved"]:
        print(f"Solved: that reaches the threshold of {threshold:g}.")
    elif result["solved"] is False:
        close = threshold - mean < noise_of(returns)
        print(f"That is {'within noise of' if close else 'below'} the threshold of {threshold:g}.")
        if cfg.algorithm_name in ("sarsa", "monte_carlo") and not (close or result["test_cut_off"]):
            print("This method allows for its own random moves, so a safer way can be its answer.")
    elif threshold is not None:
        print("No verdict: --ep_max_steps cut episodes short, and the threshold is for whole ones.")
    print(f"Files: {cfg.out or cfg.load}")


@common.one_line_on_ctrl_c()
def main(cfg: Config) -> tuple[Any, Any]:
    runs = run_each(cfg)
    for agent, result in runs:
        summarise(agent.cfg, result)
        if agent.cfg.out:
            plot([(agent, result)], Path(agent.cfg.out, "curves.png"), show=len(runs) == 1)
    if agent.cfg.out and len(runs) > 1:
        plot(runs, Path(agent.cfg.out).with_name("comparison.png"), show=True)
        print(f"\nSide by side: {Path(agent.cfg.out).with_name('comparison.png')}")
    for agent, _ in runs if cfg.render else []:
        print("Showing the test episodes in a window. Ctrl-C stops.")
        with suppress(KeyboardInterrupt), make_env(agent.cfg, "human") as env:
            test(agent.cfg, env, agent)
    return agents_and_results(runs)


if __name__ == "__main__":
    agent, result = main(common.parse_args(Config))
