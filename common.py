"""Seeding, smoothing, and the way from flags to a checked Config and a folder to write in.

No reinforcement learning happens here, so you can skip this file on a first reading.
"""

import argparse
import ast
import contextlib
import csv
import dataclasses
import difflib
import gc
import importlib
import inspect
import io
import itertools
import json
import logging
import math
import os
import random
import re
import sys
import typing
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self, SupportsFloat, TypeVar

import gymnasium as gym
import matplotlib
import numpy as np
from matplotlib.font_manager import get_font_names

gc.freeze()  # spares Python its slow searches of the imported libraries for garbage
# Some Chinese fonts come in one weight only, and matplotlib would say so for every text size.
logging.getLogger("matplotlib.font_manager").addFilter(lambda note: "weight" not in note.msg)

# %% Seeding and smoothing


def all_seed(seed: int) -> None:
    """Seed Python, NumPy and, for the scripts that use it, torch."""
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def episode_seeds(cfg: "Settings", purpose: str, count: int) -> list[int]:
    """Seeds for `env.reset`. Each purpose has its own, and no other random stream is touched."""
    # Many tasks take only 32 bits. Format 1 drew 63, and its runs must repeat their own tests.
    bits = 63 if cfg.saved.get("format") == 1 and not cfg.trains else 32
    rng = np.random.default_rng([cfg.seed, *purpose.encode()])
    return rng.integers(2**bits, size=count).tolist()


def smooth(values: Sequence[float], weight: float = 0.9) -> list[float]:
    """Moving average: each point is `weight` of the one before, and the rest is the new value."""
    return list(itertools.accumulate(values, lambda last, new: weight * last + (1 - weight) * new))


def fonts() -> dict[str, list[str]]:
    """Matplotlib settings that keep the user's own fonts, and add Greek and any Chinese ones."""
    chinese = [name for name in get_font_names() if re.search(r"CJK|Hei|PingFang|Source Han", name)]
    families = [*matplotlib.rcParams["font.family"], "DejaVu Sans", *sorted(chinese)]
    return {"font.family": families, "font.sans-serif": matplotlib.rcParams["font.sans-serif"]}


# %% Settings

# A setting's type says what it may be. A plain int or float may be any finite number.
Count = Annotated[int, 1, 10**9]
Seed = Annotated[int, 0, 2**32 - 1]
Fraction = Annotated[float, 0, 1]
Positive = Annotated[float, 1e-30, 1e30]
NonNegative = Annotated[float, 0, 1e30]
BY_TASK: Any = None  # as a default: unless you set it, it comes from TASK_DEFAULTS or the task
LENGTHS = ("train_steps", "train_eps", "step_budget")  # the ways to say how long a run is


class Share(float):
    """In TASK_DEFAULTS: a number of steps, given as a share of the run's length."""


class Facts:
    """What a Config knows besides its flags. `check_config` fills these in."""

    script = ""  # the name of the file, so that a run is loaded by the script that saved it
    n_states = n_actions = 0
    trains = True  # False when a saved run is only to be tested
    limit_is_fair = True  # does the threshold still apply to an episode that was cut off?
    given: set[str]  # the settings that the user chose
    saved: dict[str, Any]  # the result.json of the run to load
    shares: dict[str, float]  # the settings that follow the run's length

    def __new__(cls, *_: Any, **given: Any) -> Self:
        self = super().__new__(cls)
        self.given, self.saved, self.shares = set(given), {}, {}
        return self


@dataclasses.dataclass(kw_only=True)
class Settings(Facts):
    """The housekeeping flags that every script has."""

    env_name: str = "CartPole-v1"
    device: str = "cpu"
    seed: Seed = 1
    train_steps: Count | None = BY_TASK
    train_eps: Count | None = None  # train for exactly this many episodes instead
    step_budget: Count | None = None  # the quick way: stop once solved, or after this many steps
    env_kwargs: dict | None = None  # passed to gym.make, as in is_slippery=False map_name=8x8
    reward_threshold: float = BY_TASK  # the mean test return that counts as solved
    ep_max_steps: Count = BY_TASK  # cut episodes off here (default: the task's limit, or 1000)
    eval_every: Annotated[int, 0, 10**9] = BY_TASK  # steps between validations; 0 is off
    eval_eps: Annotated[int, 1, 10**6] | None = None  # episodes in each (default: what fits)
    test_eps: Annotated[int, 1, 10**6] = 100  # episodes in the final test
    out: str | None = None  # the run folder (default: a new one under runs/)
    load: str | None = None  # test the run in this folder; with --train_steps, continue it
    render: bool = False  # watch the test episodes


AnyConfig = TypeVar("AnyConfig", bound=Settings)

# %% Refusals


def refuse(message: str) -> NoReturn:
    """Stop with one line on standard error, and no traceback."""
    raise SystemExit("error: " + " ".join(message.split()))


@contextlib.contextmanager
def refusing(problem: str, cure: str) -> Iterator[None]:
    """Turn whatever goes wrong inside the block into a refusal."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        refuse(f"{problem} ({cause}); {cure}")


@contextlib.contextmanager
def one_line_on_ctrl_c() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        refuse("stopped by Ctrl-C; whatever was saved is whole, and --load opens it")


def finite(value: SupportsFloat, what: str = "a reward", cure: str = "mend the task") -> float:
    if not math.isfinite(value):
        refuse(f"{what} is no longer finite; {cure}. Whatever was saved before this still loads")
    return float(value)


def closest(word: str, known: Sequence[str], otherwise: str) -> str:
    matches = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {matches[0]}?" if matches else otherwise


# %% From flags to a Config


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        refuse(f"{message}; see --help")


def setting_types(config_class: type[Settings]) -> dict[str, tuple[Any, ...]]:
    """Each setting's (type, lowest, highest), with `int | None` read as `int`."""
    hints = typing.get_type_hints(config_class, include_extras=True)
    types = {}
    for name in (field.name for field in dataclasses.fields(config_class)):
        hint = hints[name]
        if type(None) in typing.get_args(hint):
            hint = typing.get_args(hint)[0]
        ranged = typing.get_origin(hint) is Annotated
        types[name] = typing.get_args(hint) if ranged else (hint, -1e30, 1e30)
    return types


def parse_args(config_class: type[AnyConfig], argv: Sequence[str] | None = None) -> AnyConfig:
    """Make a flag of each Config field, with the field's comment as its help."""
    argv = sys.argv[1:] if argv is None else argv
    if "ipykernel" in sys.modules and any(arg == "-f" or arg.startswith("--f=") for arg in argv):
        argv = []  # pasted into a notebook: these arguments are the kernel's own
    # A pasted class has no source to read, so look for it only when help is asked for.
    classes = (Settings, config_class) if {"-h", "--help"} & set(argv) else ()
    source = "".join(inspect.getsource(each) for each in classes)
    lines = dict(re.findall(r"^    (\w+): (.*)$", source, re.MULTILINE))
    parser = Parser(description=config_class.__doc__, allow_abbrev=False)
    types = setting_types(config_class)
    for name, (kind, *_) in types.items():
        code, _, text = lines.get(name, "").partition("  # ")
        default = "by task" if "BY_TASK" in code else getattr(config_class, name, None)
        if default is not None and "(default" not in text:
            text += f" (default: {default})"
        options: dict[str, Any] = {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif kind is dict:
            options = {"metavar": "NAME=VALUE", "nargs": "+", "action": "extend"}
        elif name == "algorithm_name":
            options["nargs"] = "+"
        text = re.sub(r"^\w+: ", "", text).replace("%", "%%")
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, help=text, **options)
    # argparse would take the -1e2 of `--shift -1e2` for a flag; `--shift=-1e2` it understands.
    joined = re.sub(r"(--\w+)\0(-\.?\d)", r"\1=\2", "\0".join(argv)).split("\0") if argv else []
    flags, unknown = parser.parse_known_args(joined)
    if unknown:
        known = [f"--{name}" for name in types]
        refuse(f"{unknown[0]} is not a flag here; {closest(unknown[0], known, 'see --help')}")
    given = {name: " ".join(v) if isinstance(v, list) else v for name, v in vars(flags).items()}
    return config_class(**{name: convert(name, v, *types[name]) for name, v in given.items()})


def convert(name: str, value: Any, kind: Any, low: float, high: float) -> Any:
    """One setting, as its declared type and within its range."""
    if kind is bool and value not in (True, False):
        refuse(f"--{name} must be True or False, not {value!r}")
    if kind is dict:
        with refusing(f"--{name} {value} cannot be read", "write plain values, as in size=8 a=b"):
            pairs = keywords(value) if isinstance(value, str) else dict(value)
            return ast.literal_eval(repr(pairs))  # only what can be saved and read back
    if kind is str:
        if not str(value).strip():
            refuse(f"--{name} is empty; give it a value or leave it out")
        return os.path.expanduser(value) if name in ("out", "load") else str(value).strip()
    if kind not in (int, float):
        return literal(value) if isinstance(value, str) else value
    with contextlib.suppress(TypeError, ValueError):
        number = float(value)  # so 1e5 and 100_000 are whole numbers too
        if low <= number <= high and number == kind(number):
            return kind(number)
    wanted = "a whole number" if kind is int else "a number"
    refuse(f"--{name} must be {wanted} from {low:.10g} to {high:.10g}, not {value!r}")


def keywords(text: str) -> dict[str, Any]:
    """`is_slippery=False map_name=8x8` as a dict."""
    before, *parts = re.split(r"(?:^|[\s,;]+)(\w+)\s*=\s*", text.strip(" ,"))
    if before or not all(parts):
        raise ValueError("each needs a name, = and a value")
    return dict(zip(parts[::2], map(literal, parts[1::2]), strict=True))


def literal(text: str) -> Any:
    """A Python literal, or else the text itself. As text, `false` would count as true."""
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    return text


def choices(name: str, value: str | Sequence[str], known: Sequence[str]) -> list[str]:
    """The known words in a setting, however they were typed: `Q-learning,SARSA` gives two."""
    text = value if isinstance(value, str) else " ".join(value)
    words = text.lower().replace("-", "_").replace(",", " ").split()
    if not words or set(words) - set(known):
        refuse(f"--{name} {text} is not known; choose from {', '.join(known)}")
    return list(dict.fromkeys(words))


# %% Checking a Config, whether it came from flags or from a notebook


def check_config(asked: AnyConfig, task_defaults: Mapping[str, Mapping[str, Any]]) -> AnyConfig:
    """Return a new Config with every setting resolved, or refuse."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console that lacks a path's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    cfg = type(asked)()
    types = setting_types(type(cfg))
    for name in set(vars(asked)).union(*task_defaults.values()) - set(dir(cfg)):
        refuse(f"{name} is not a setting; {closest(name, list(types), 'add it to Config')}")
    given = {name: convert(name, value, *types[name]) for name, value in chosen(asked).items()}
    if {"train_eps", "train_steps"} <= set(given):
        refuse("--train_eps and --train_steps both say how long to train; give only one")
    if "env_name" in given:
        given["env_name"] = current_env_name(given["env_name"])
    saved = saved_settings(cfg, given) if given.get("load", cfg.load) else {}
    env_name = current_env_name((saved | given).get("env_name", cfg.env_name))
    cfg.given |= set(given)

    general = task_defaults.get("*", {})
    row = task_defaults.get(env_name) or task_defaults.get(env_name.rpartition(":")[2], {})
    by_task = {*general, "reward_threshold", "ep_max_steps", *LENGTHS}
    edited = {name: getattr(cfg, name) for name in by_task if getattr(cfg, name) is not None}
    for name in edited.keys() & general.keys():
        print(f"note: Config gives {name} a value, so TASK_DEFAULTS does not; BY_TASK would let it")
    settings: dict[str, Any] = dict(vars(cfg))
    for source in general, row, edited, saved, given, {"env_name": env_name}:  # the later wins
        if any(source.get(name) for name in LENGTHS):
            settings |= dict.fromkeys(LENGTHS)
        settings |= source
    for name, value in settings.items():
        if isinstance(value, Share):
            cfg.shares[name] = value
        elif name in types:
            setattr(cfg, name, None if value is None else convert(name, value, *types[name]))
    if cfg.trains and (cfg.train_steps or cfg.train_eps):
        cfg.step_budget = None
    own_length = {**general, **row}.get("train_steps", 100_000)
    length = cfg.train_steps or min(own_length, cfg.step_budget or math.inf)
    for name, share in cfg.shares.items():
        setattr(cfg, name, max(1, round(share * length)))
    if "step_budget" in given and not cfg.eval_every:
        print("note: with --eval_every 0, nothing can end the run before --step_budget")
    check_env(cfg, row)
    return cfg


def chosen(cfg: Settings) -> dict[str, Any]:
    """What was passed to Config, set on it afterwards, or set on the class as `Config.x = 1`."""
    values = {}
    for field in dataclasses.fields(cfg):
        own = getattr(cfg, field.name)
        if field.name in cfg.given or own != field.default:
            values[field.name] = own
        elif getattr(type(cfg), field.name) != field.default:
            values[field.name] = getattr(type(cfg), field.name)
    return {name: value for name, value in values.items() if value is not None}


def current_env_name(name: str) -> str:
    """Forgive wrong case, a missing version and a retired version."""
    module, colon, wanted = name.rpartition(":")
    module = re.sub(r"[/\\]", ".", module.removesuffix(".py")).lstrip(".")
    if module:
        sys.path.extend({os.getcwd()} - set(sys.path))
        with refusing(f"--env_name: cannot import {module}", "name it from the current folder"):
            importlib.import_module(module)
    if wanted in gym.registry:
        return module + colon + wanted
    family, _, version = wanted.lower().partition("-v")
    kin = [spec for spec in gym.registry.values() if spec.id.lower().partition("-v")[0] == family]
    kin.sort(key=lambda spec: spec.version or 0)
    found = [spec for spec in kin if spec.id.lower() == wanted.lower()]
    if not version or (version.isdecimal() and kin and int(version) < (kin[-1].version or 0)):
        found += kin[-1:]
    if not found:
        hint = closest(wanted, list(gym.registry), "give your own task as module:Name-v0")
        refuse(f"--env_name {name} is not a known environment; {hint}")
    print(f"note: running {found[0].id} for --env_name {name}")
    return module + colon + found[0].id


def check_env(cfg: Settings, row: Mapping[str, Any]) -> None:
    """Try one step of the task, and fill in its sizes, its step limit and its threshold."""
    task, options = f"--env_name {cfg.env_name}", cfg.env_kwargs or {}
    for name, flag in ("max_episode_steps", "--ep_max_steps"), ("render_mode", "--render"):
        if name in options:
            refuse(f"--env_kwargs cannot set {name}; use {flag}")
    cure = "check --env_kwargs" if options else "install what it needs, or pick another"
    with warnings.catch_warnings(action="ignore"):  # the script's own gym.make will give them
        with refusing(f"{task} does not start", cure):
            env = gym.make(cfg.env_name, **options)
            cfg.n_states = gym.spaces.flatdim(env.observation_space)
        if not isinstance(env.action_space, gym.spaces.Discrete):
            kind = type(env.action_space).__name__
            refuse(f"{task} has {kind} actions, but max Q needs Discrete ones; pick another")
        cure = """if it follows the old gym API, make reset(seed=, options=) return (observation,
            info), and step return (observation, reward, terminated, truncated, info)"""
        with env, refusing(f"{task} fails on its first step", cure):
            observation, _ = env.reset(seed=0)
            if len(gym.spaces.flatten(env.observation_space, observation)) != cfg.n_states:
                raise ValueError("its observation does not fit its observation_space")
            _, _, _, _, _ = env.step(env.action_space.start)
    if cfg.render and "human" not in env.metadata.get("render_modes", []):
        refuse(f"--render: {cfg.env_name} cannot draw itself in a window; leave the flag out")
    display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if cfg.render and sys.platform == "linux" and not display:
        refuse("--render: there is no display; experiments/watch.py makes a GIF of a saved run")
    spec = gym.spec(cfg.env_name.rpartition(":")[2])
    cfg.n_actions = int(env.action_space.n)
    cfg.ep_max_steps = cfg.ep_max_steps or int(spec.max_episode_steps or 1000)
    rules = cfg.given if "ep_max_steps" in cfg.given else set(row)
    own_rules = {"ep_max_steps", "reward_threshold"} <= rules  # the two were chosen together
    cfg.limit_is_fair = own_rules or cfg.ep_max_steps >= (spec.max_episode_steps or math.inf)
    if cfg.reward_threshold is None and spec.reward_threshold is not None:
        cfg.reward_threshold = float(spec.reward_threshold)


def check_fits_in_ram(bytes_by_flag: Mapping[str, float]) -> None:
    needed, flag = sum(bytes_by_flag.values()), max(bytes_by_flag, key=bytes_by_flag.__getitem__)
    gibibytes = min(needed, 1e300) / 2**30
    with refusing(f"{flag}: this run needs {gibibytes:.3g} GiB of RAM", "choose less"):
        if sys.platform == "win32":
            np.empty(int(needed), np.uint8)  # Windows refuses at once what it could not supply
        elif needed > (ram := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise MemoryError(f"there are {ram / 2**30:.3g}")


def device_name(name: str) -> str:
    device = name.lower().replace("gpu", "cuda")
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9]\d*))?", device):
        refuse(f"--device {name} is not a device; use cpu, cuda, cuda:N or mps")
    return device


def usable_device(name: str) -> str:
    import torch  # only here, so that the tabular script runs without it

    device = device_name(name)
    if ":" in device and 0 < (count := torch.cuda.device_count()) <= int(device[5:]):
        refuse(f"--device {name} does not exist; the last one is cuda:{count - 1}")
    try:  # torch also counts GPUs that it cannot use, so only doing some work will tell
        (torch.ones(1, device=device) + 1).item()
    except Exception as error:
        cause = str(error).partition("\n")[0][:120]
        print(f"note: --device {name} cannot be used here ({cause}), so this runs on the CPU")
        return "cpu"
    return device


# %% The --load and --out folders

FORMAT = 2  # of a run folder
RUN_FILES = "result.json", "episodes.csv", "model.pt", "q_table.npy", "curves.png", "comparison.png"


def read_result(folder: str) -> dict[str, Any]:
    path = Path(folder, "result.json")
    with refusing(f"--load: cannot read {path}", "give the folder of one run"):
        result = json.loads(path.read_bytes())
        if result["format"] > FORMAT:
            refuse(f"--load: {folder} was saved by a newer version; update these scripts")
        if missing := {"script", "config", "steps", "stopped_by", "episode_log"} - set(result):
            raise ValueError(f"it has no {missing.pop()}")
        # JSON would turn a tuple into a list, so these are also saved as Python text.
        result["config"]["env_kwargs"] = ast.literal_eval(result.get("env_kwargs", "None"))
    return result


def saved_settings(cfg: Settings, given: Mapping[str, Any]) -> dict[str, Any]:
    """Load the run into cfg.saved, see whether it is to go on, and return what it keeps."""
    folder = given.get("load", cfg.load)
    cfg.saved = read_result(folder)
    if cfg.saved["script"] != cfg.script:
        refuse(
            f"--load: {folder} was trained by {cfg.saved['script']}.py; load it with that script"
        )
    types = setting_types(type(cfg))
    kept = {name: value for name, value in cfg.saved["config"].items() if name in types}
    kept = {name: kept[name] for name in kept.keys() - {"load", "out", "render", "device"}}
    free = set(setting_types(Settings)) - {"env_name", "env_kwargs"}
    for name in given.keys() - free:
        if given[name] != (used := kept.get(name, getattr(cfg, name))):
            refuse(f"--load: {folder} was trained with --{name} {used}; leave that flag out")
    cfg.trains = False
    for name in given.keys() & LENGTHS:
        done = cfg.saved["episodes" if name == "train_eps" else "steps"]
        if given[name] < done:
            refuse(f"--{name} counts from the start, and {folder} is at {done}; give more")
        cfg.trains = given[name] > done
    cfg.given = set(cfg.saved.get("given", [])) - {"load", "out", "render", "device", *LENGTHS}
    if cfg.trains and cfg.saved["format"] == 1:  # where most validations played far fewer episodes
        del kept["eval_every"], kept["eval_eps"]
    shares = cfg.saved.get("shares", {}) if cfg.trains else {}
    return kept | {name: Share(share) for name, share in shares.items() if name in types}


def describe(cfg: Settings) -> dict[str, Any]:
    """The part of result.json that says what was run."""
    libraries = [
        sys.modules[name] for name in ("torch", "gymnasium", "numpy") if name in sys.modules
    ]
    return {
        "format": FORMAT,
        "script": cfg.script,
        "config": cfg.saved.get("config", {}) | dataclasses.asdict(cfg),
        "env_kwargs": repr(cfg.env_kwargs),
        "given": sorted(cfg.given),
        "shares": cfg.shares if cfg.trains else cfg.saved.get("shares", {}),
        "device": cfg.device,
        "versions": {library.__name__: str(library.__version__) for library in libraries},
    }


def save_run(cfg: Settings, result: dict[str, Any], files: Mapping[str, bytes]) -> None:
    """Write these files, episodes.csv and result.json, if the run has a folder."""
    result |= describe(cfg)
    table = io.StringIO()
    csv.writer(table).writerows([("episode", "step", "return", "length"), *result["episode_log"]])
    encode = json.JSONEncoder(default=repr, skipkeys=True).encode
    text = ",\n".join(f' "{key}": {encode(value)}' for key, value in result.items())
    texts = {"episodes.csv": table.getvalue(), "result.json": f"{{\n{text}\n}}\n"}
    if cfg.out:
        write_files(cfg.out, {**files, **{name: text.encode() for name, text in texts.items()}})


def write_files(folder: str | Path, files: Mapping[str, bytes]) -> None:
    """Write all under other names and then rename, so that no death can leave half a file."""
    drafts = {name: Path(folder, f"{name}.part") for name in files}
    with refusing(f"cannot save in {folder}", "make room; what it held before is still whole"):
        try:
            for name, draft in drafts.items():
                draft.write_bytes(files[name])
            for name, draft in drafts.items():
                draft.replace(Path(folder, name))
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)


@contextlib.contextmanager
def run_folder(cfg: Settings) -> Iterator[None]:
    """Claim cfg.out, or a new folder under runs/, so that no other run can write there."""
    if not (cfg.trains or cfg.out):  # a test of a saved run writes nothing unless asked to
        yield
        return
    with refusing(f"--out: cannot write in {cfg.out or 'runs'}", "choose another folder"):
        numbers = itertools.count(1)
        while not cfg.out:
            env_name = re.sub(r"[^\w-]", "_", cfg.env_name)
            with contextlib.suppress(FileExistsError):
                folder = Path("runs", f"{cfg.script}_{env_name}_{next(numbers)}")
                folder.mkdir(parents=True)
                cfg.out = str(folder)
        Path(cfg.out).mkdir(parents=True, exist_ok=True)
        if any(Path(cfg.out, name).exists() for name in RUN_FILES):
            refuse(f"--out: {cfg.out} already holds a run; choose another folder, or --load it")
        claim = Path(cfg.out, "episodes.csv")
        claim.touch(exist_ok=False)
    try:
        yield
    finally:
        if claim.stat().st_size == 0:  # the run saved nothing, so the folder is free again
            claim.unlink()
