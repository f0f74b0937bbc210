"""Turn a lesson script into a notebook that runs by itself, in Jupyter or Colab.

python experiments/notebook.py double_dqn --out double.ipynb --exercise
"""

import argparse
import ast
import inspect
import re
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from exercises import EXERCISES, Exercise, answer_with, expect, toy_agent
from runs import ROOT, common, script_path

BLANK = "your_answer()"


def blanked(source: str, exercise: Exercise) -> str:
    """The script with the right-hand side of each of the idea's lines taken out."""
    lines = source.encode().splitlines(keepends=True)  # ast counts its columns in bytes
    values = []
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef) and function.name in exercise.blanks:
            for node in ast.walk(function):
                if isinstance(node, ast.Assign | ast.Return) and node.value:
                    name = ast.unparse(node).split()[0]
                    if name in exercise.blanks[function.name].split():
                        values.append(node.value)
    for value in sorted(values, key=lambda value: -value.lineno):
        first, last = value.lineno - 1, (value.end_lineno or 0) - 1
        start, end = lines[first][: value.col_offset], lines[last][value.end_col_offset :]
        lines[first : last + 1] = [start + BLANK.encode() + end]
    return b"".join(lines).decode()


def check_cell(exercise: Exercise) -> str:
    helpers = [inspect.getsource(f) for f in (expect, toy_agent, answer_with, exercise.check)]
    blank = f'def {BLANK} -> Any:\n    raise AssertionError("Not yet: fill in each {BLANK}.")\n'
    call = f'{exercise.check.__name__}(SimpleNamespace(**globals()))\nprint("Right.")'
    return "\n\n".join(["from types import SimpleNamespace\n", blank, *helpers, call])


def make_notebook(source: str, exercise: Exercise | None = None) -> nbformat.NotebookNode:
    requirements = " ".join(f'"{line}"' for line in (ROOT / "requirements.txt").read_text().split())
    shared = (ROOT / "common.py").read_text("utf-8")
    script, _, _ = source.partition('if __name__ == "__main__":')
    sections = re.split(r"^(?=# %%)", blanked(script, exercise) if exercise else script, flags=re.M)
    title = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
    intro = f"# {title}\n\nIf an import fails, run `%pip install {requirements}` first."
    cells = [new_markdown_cell(intro), new_code_cell(f"%%writefile common.py\n{shared}")]
    cells += [new_code_cell(section.strip()) for section in sections]
    if exercise:
        task = f"""Replace each `{BLANK}` above, following the equation in the comment over it.
Run that cell again, and then this check, which names the usual mistakes."""
        cells[0].source += f"\n\n**Exercise:** fill in each `{BLANK}`. A check comes at the end."
        cells += [new_markdown_cell(task), new_code_cell(check_cell(exercise))]
    cells.append(new_code_cell("agent, result = main(Config())"))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel})


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = common.Parser(__doc__)
    parser.add_argument("script", help="such as double_dqn, or the path of your own")
    parser.add_argument("--out", type=Path, help="(default: the script's name, with .ipynb)")
    parser.add_argument("--exercise", action="store_true", help="blank the idea, and add a check")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    path = script_path(args.script)
    if args.exercise and path.stem not in EXERCISES:
        common.refuse(f"{path.stem} has no exercise; choose from {', '.join(EXERCISES)}")
    exercise = EXERCISES[path.stem] if args.exercise else None
    with common.refusing(f"cannot read {path}", "give a lesson script"):
        source = path.read_text("utf-8-sig")
    notebook = make_notebook(source, exercise)
    out = args.out or Path(f"{path.stem}.ipynb")
    with common.refusing(f"--out: cannot write {out}", "choose a new name"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with open(out, "x", encoding="utf-8") as file:  # never over a student's answers
            nbformat.write(notebook, file)
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
