"""Flags as people type them, and what can go wrong. A refusal is one line and loses nothing."""

import json
from pathlib import Path

import pytest
import torch

import common
import dqn
from helpers import (
    ROOT,
    both_endings,
    every_script,
    python,
    quick_run,
    refusal,
    summary,
)


@both_endings
def test_flags_reach_the_config(script):
    flags = ["--gamma", "0.5", "--train_steps", "1e5", "--step_budget=100_000", "--seed", "0"]
    cfg = common.parse_args(script.Config, flags)
    assert (cfg.gamma, cfg.train_steps, cfg.step_budget, cfg.seed) == (0.5, 100000, 100000, 0)
    assert isinstance(cfg.train_steps, int)


@both_endings
def test_a_given_value_beats_the_tasks_default_and_the_callers_config_is_left_alone(script):
    cfg = script.Config(env_name="CliffWalking-v1", ep_max_steps=77)
    resolved = script.resolve(cfg)
    assert (resolved.ep_max_steps, resolved.reward_threshold) == (77, -13)
    assert cfg.reward_threshold is None


@both_endings
@pytest.mark.parametrize(
    "flags, words",
    [
        ("--gama 0.9", "did you mean --gamma?"),
        ("--gamma 1.5", "--gamma must be a number from 0 to 1"),
        ("--gamma 0,9", "--gamma"),
        ("--gamma", "--gamma"),
        ("--lr nan", "--lr"),
        ("--lr inf", "--lr"),
        ("--lr -1e-3", "--lr must be"),
        ("--lr 0", "--lr"),
        ("--seed -1", "--seed"),
        ("--train_steps 2.5", "whole number"),
        ("--test_eps 0", "--test_eps"),
        ("--train_eps 5 --train_steps 5", "give only one"),
        ("--device tpu", "use cpu, cuda"),
        ("--env_name CartPol-v1", "did you mean CartPole-v1?"),
        ("--env_name CartPole-v9", "not a known environment"),
        ("--env_name Pendulum-v1", "needs Discrete"),
        ("--env_name NeedsAnExtra-v0", "Box2D is not installed"),
        ("--env_name no_such_module:Task-v0", "cannot import no_such_module"),
        ("--env_name Treadmill-v0 --render", "--render"),
        ("--env_kwargs windy", "each needs a name"),
        ("--env_kwargs windy=True", "check --env_kwargs"),
        ("--env_kwargs max_episode_steps=9", "use --ep_max_steps"),
        ("--epsilon_decay 0.995", "each step, give 199.5"),
        ("--lr_decay 0.99", "give 99.5"),
        ("--env_name FrozenLake-v1 --env_kwargs map_name=None", "draws a layout of its own"),
        ("--env_name Maze-v0", "draws a layout of its own"),
        ("--env_name NormalisedView-v0", "take NormalizeObservation"),
        ("--env_name NormalisedPay-v0", "NormalizeReward off"),
        ("--env_name NanReward-v0", "a reward is no longer finite"),
        ("--env_name TwoPays-v0", "a reward holds 2 numbers"),
        ("--env_name Mission-v0", "FilterObservation"),
        ("--env_name WrongShape-v0", "unlike its observation_space"),
        ("--load nowhere", "--load: cannot read"),
    ],
)
def test_refused_before_anything_is_written(script, flags, words):
    assert words in refusal(script, flags)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--batch_size 64 --memory_capacity 10", "--batch_size is larger than --memory_capacity"),
        ("--env_name Taxi --memory_capacity 1e9", "--memory_capacity: this run needs"),
        ("--hidden_dim 1e6", "--hidden_dim"),
    ],
)
def test_impossible_sizes_are_refused(flags, words):
    assert words in refusal(dqn, flags)


def test_the_states_of_random_play_count_toward_the_ram(monkeypatch):
    monkeypatch.setattr(common.os, "sysconf", lambda _: 2**17)  # 16 GiB
    assert "--env_name: this run needs" in refusal(dqn, "--env_name Wide-v0 --memory_capacity 64")


def test_without_box2d_the_refusal_has_a_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(common.sys.modules, "Box2D", None)
    assert '--no-build-isolation "gymnasium[box2d]"' in refusal(dqn, "--env_name LunarLander-v3")


@both_endings
def test_a_config_built_by_hand_is_checked_too(script):
    with pytest.raises(SystemExit, match="--gamma"):
        script.main(script.Config(gamma=2))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("device", ["cuda", "GPU", "CUDA", "cuda:0", "mps"])
def test_a_missing_device_falls_back_with_one_notice(device, capsys):
    assert quick_run(dqn, device=device, train_steps=1)[1]["device"] == "cpu"
    assert capsys.readouterr().out.count("note:") == 1


def test_a_present_device_is_used_and_a_wrong_index_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    devices = [dqn.resolve(dqn.Config(device=name)).device for name in ("GPU", "Cuda:0")]
    assert devices == ["cuda", "cuda:0"]
    assert "the last one is cuda:0" in refusal(dqn, "--device cuda:1")


@both_endings
@pytest.mark.parametrize(
    "typed, meant, notices",
    [
        ("CliffWalking-v0", "CliffWalking-v1", 1),
        ("CliffWalking", "CliffWalking-v1", 1),
        ("cartpole-v1", "CartPole-v1", 1),
        ("cartpole-V0", "CartPole-v0", 1),
        (" CartPole-v0 ", "CartPole-v0", 0),
        ("tiny_tasks:TwoRoomsFromFive-v0", "tiny_tasks:TwoRoomsFromFive-v0", 0),
        ("TupleSeen-v0", "TupleSeen-v0", 0),
        ("GridSeen-v0", "GridSeen-v0", 0),
    ],
)
def test_environment_names_and_spaces(script, typed, meant, notices, capsys):
    _, result = quick_run(script, env_name=typed, train_steps=140)
    assert (result["config"]["env_name"], result["steps"]) == (meant, 140)
    assert capsys.readouterr().out.count("note: running") == notices


@both_endings
def test_render_with_no_display_points_to_the_gif(script, monkeypatch):
    monkeypatch.setattr(common.sys, "platform", "linux")
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    assert "watch.py" in refusal(script, "--render")


@pytest.mark.parametrize("steps", [4, 100])  # broken by the last update, or by an earlier one
def test_a_learning_rate_that_blows_up_is_named(steps):
    with pytest.raises(SystemExit, match="lower --lr"):
        quick_run(dqn, lr=1e30, layer_norm=False, batch_size=2, train_steps=steps)


@both_endings
def test_a_policy_that_never_arrives_is_cut_off_and_reported(script):
    agent, result = quick_run(script, env_name="CliffWalking-v1", train_steps=1, ep_max_steps=10)
    assert "3 of them were cut off at 10 steps" in summary(script, agent, result)
    assert min(result["test_returns"]) >= 10 * -100
    assert result["solved_at_step"] is None  # though wandering for 10 steps beats −13


@both_endings
def test_ctrl_c_saves_and_plots_what_was_learned(script):
    settings = {"stretch": False} if hasattr(script.Config, "stretch") else {}  # no random play
    quick_run(script, main=True, env_name="Interrupted-v0", train_steps=9999, out="run", **settings)
    result = json.loads(Path("run/result.json").read_text())
    assert (result["stopped_by"], result["steps"]) == ("Ctrl-C", 3499)
    assert Path("run/curves.png").exists()
    assert script.main(script.Config(load="run"))[1]["test_returns"] == [3, 3, 3]


@both_endings
def test_ctrl_c_during_the_test_loses_nothing(script, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Ctrl-C"):
        patch.setattr(script, "test", interrupt)
        quick_run(script, main=True, out="run")
    assert script.main(script.Config(load="run"))[1]["steps"] == 200


@every_script
def test_help_explains_every_flag_in_ascii(script, capsys):
    with pytest.raises(SystemExit) as stop:
        common.parse_args(script.Config, ["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert stop.value.code == 0 and text.isascii()
    assert "--gamma X discount factor (default:" in text
    assert all(f"--{name}" in text for name in common.setting_types(script.Config))


@pytest.mark.parametrize(
    "script, encoding",
    [("dqn", "ascii"), ("tabular_sarsa_qlearning", "gbk")],
)
def test_the_command_with_no_display_an_old_console_and_an_awkward_path(script, encoding):
    out = "我的 $run_{1}$ 🙂"
    flags = ["--train_steps", 200, "--test_eps", 2, "--out", out]
    flags += ["--algorithm_name", r"$\oops$" if script == "dqn" else "sarsa"]
    done = python(ROOT / f"{script}.py", *flags, PYTHONIOENCODING=encoding, DISPLAY="")
    assert (done.returncode, done.stderr) == (0, b"")
    assert Path(out, "curves.png").exists()


def test_a_refusal_is_one_line_on_standard_error():
    done = python(ROOT / "tabular_sarsa_qlearning.py", "--gamma", 2)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, b"", 1)
