"""The two-cell paste and the generated notebooks in a real kernel, and the exercises' checks."""

import json
import sys
import types
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import notebook
from exercises import EXERCISES
from helpers import ROOT, TABULAR, every_script

SHORT = "Config(train_steps=80, eval_every=40, test_eps=2)"


def run_cells(*sources, **options):
    cells = list(map(nbformat.v4.new_code_cell, sources))
    return NotebookClient(nbformat.v4.new_notebook(cells=cells), **options).execute().cells


def text_of(name):
    return (ROOT / f"{name}.py").read_text(encoding="utf-8")


def figures(cell):
    return sum("image/png" in output.get("data", {}) for output in cell.outputs)


def printed(cell):
    return "".join(output.get("text", output.get("evalue", "")) for output in cell.outputs)


def test_a_script_pasted_unchanged_runs_and_percent_run_keeps_its_flags():
    *_, pasted, after, _ = run_cells(
        "%%writefile common.py\n" + text_of("common"),
        text_of(TABULAR),
        "print(agent['sarsa'].steps, result['q_learning']['solved'])",
        f'%run "{ROOT / "dqn.py"}" --train_steps 10 --seed 4 --out run',
    )
    assert figures(pasted) == 1 and printed(after) == "20000 True\n"
    assert json.loads(Path("run/result.json").read_text())["config"]["seed"] == 4


def code_of(name, *flags):
    out = f"{name}{len(flags)}.ipynb"
    notebook.main([name, "--out", out, *flags])
    nbformat.validate(written := nbformat.read(out, 4))
    return [cell.source for cell in written.cells if cell.cell_type == "code"]


def test_a_notebook_trains_and_shows_its_figure():
    sources = []
    for name in "dqn", "rainbow_dqn", TABULAR:
        *cells, last = code_of(name)
        assert len(cells) == 2 + text_of(name).count("\n# %%")
        sources += [*cells, last.replace("Config()", SHORT)]
    ran = [cell for cell in run_cells(*sources) if SHORT in cell.source]
    assert [figures(cell) for cell in ran] == [1] * 3


def test_an_exercise_fails_its_check_until_the_answer_is_typed_in():
    *cells, check, _ = code_of("double_dqn", "--exercise")
    answer = next(cell for cell in code_of("double_dqn") if "class Agent" in cell)
    assert "argmax_a' Q(s', a'; θ); θ⁻)" in next(cell for cell in cells if "class Agent" in cell)
    *_, before, _, after = run_cells(*cells, check, answer, check, allow_errors=True)
    assert "fill in each" in printed(before) and printed(after) == "Right.\n"
    with pytest.raises(SystemExit, match="cannot write"):
        code_of("double_dqn")


def check(name, source):
    """Run a script's text and then its check cell, as the notebook would."""
    module = sys.modules["answer"] = types.ModuleType("answer")
    exec(source, vars(module))
    exec(notebook.check_cell(EXERCISES[name]), vars(module))


@every_script
def test_each_check_passes_the_true_lines_and_fails_each_blank(script):
    name, source = script.__name__, text_of(script.__name__)
    check(name, source)
    lines, blanked = source.splitlines(), notebook.blanked(source, EXERCISES[name]).splitlines()
    blanks = [number for number, line in enumerate(blanked) if line != lines[number]]
    assert len(blanks) >= len(" ".join(EXERCISES[name].blanks.values()).split())
    for number in blanks:
        with pytest.raises(AssertionError, match="fill in each"):
            check(name, "\n".join([*lines[:number], blanked[number], *lines[number + 1 :]]))


ENDING = "(1 - terminated)", "1", "a terminal state has a future"
TRAPS = {
    TABULAR: [
        ("[step.next_state].max()", "[step.next_state, step.next_action]", "this is SARSA's"),
        ("[step.next_state, step.next_action]", "[step.next_state].max()", "Q-learning's max"),
        ("(1 - step.terminated)", "1", "a terminal state has a future"),
        ("(1 - step.terminated)", "(1 - step.done)", "not an ending"),
        ("agent.cfg.gamma * ", "", "γ is missing"),
    ],
    "dqn": [
        ENDING,
        ("self.cfg.gamma * ", "", "γ is missing"),
        ("self.target_net(next", "self.policy_net(next", "needs θ⁻"),
        (".squeeze(1)  # (B,)", "", "B×B"),
        ("mse_loss(q, targets)", "mse_loss(q, targets, reduction='sum')", "a sum"),
        (".gather(1, actions.unsqueeze(1)).squeeze(1)", ".amax(1)", "the best action's"),
    ],
    "double_dqn": [
        ENDING,
        ("best = self.policy_net", "best = self.target_net", "this is DQN's max"),
        ("next_q = self.target_net", "next_q = self.policy_net", "both chooses and scores"),
        (
            "self.target_net(next_states).gather(1, best)",
            "self.policy_net(next_states)[:, :1]",
            "swap",
        ),
    ],
    "dueling_dqn": [
        ("mean(dim=-1,", "mean(dim=0,", "the mean is over the batch"),
        ("mean(dim=-1, keepdim=True)", "mean()", "the mean is over the batch"),
        (" - advantages.mean(dim=-1, keepdim=True)", "", "not centred"),
        ("advantages.mean(", "advantages.amax(", "the max"),
    ],
    "noisy_dqn": [
        (" + self.bias_sigma * bias_noise", "", "the bias has no noise"),
        (" + self.weight_sigma * weight_noise", "", "the weight has no noise"),
        ("_sigma * ", "_sigma * 0 + ", "not scaled"),
        (" + self.", " * 0 + self.", "μ is missing"),
    ],
    "per_dqn": [
        (" ** self.cfg.alpha", "", "α is missing"),
        ("np.abs(errors)", "errors", "absolute value"),
        ("** -beta", "** beta", "the exponent"),
        ("** -beta", "** -1", "β is missing"),
        ("weights / weights.max()", "weights", "the largest"),
    ],
    "c51_dqn": [
        ("(1 - terminated)", "(1 + 0 * terminated)", "a terminal state has a future"),
        ("(inside - lower)", "(lower + 1 - inside)", "the nearer atom"),
        ("self.cfg.gamma * ", "", "γ is missing"),
    ],
    "rainbow_dqn": [
        ENDING,
        ("self.cfg.gamma**k * r", "r", "not discounted"),
        ("** len(self.window)", "** self.cfg.n_step", "a short window"),
        (" ** len(self.window)", "", "this is γ¹"),
        ("(1 - terminated)", "(1 - (terminated or truncated))", "not an ending"),
    ],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name, right, wrong, words", [(name, *trap) for name in TRAPS for trap in TRAPS[name]]
)
def test_each_check_names_each_known_trap(name, right, wrong, words):
    with pytest.raises(AssertionError, match=words):
        check(name, text_of(name).replace(right, wrong))
