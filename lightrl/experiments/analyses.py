"""`lightrl analyze`: the field's figures for the bandit, the two-step task and Harlow's."""

import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.multi_agent import MultiAgent
from lightrl.aliases import Results
from lightrl.envs.bandits import Bandit, TwoStep
from lightrl.envs.factory import EnvSource
from lightrl.envs.harlow import Harlow
from lightrl.errors import UsageError
from lightrl.experiments.recording import opened, record_episodes
from lightrl.experiments.watching import Arrays
from lightrl.storage.files import output_path, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def analyze(
    run: Algorithm | str | os.PathLike[str],
    env: "EnvSource | None" = None,
    episodes: int = 1000,
    out: str | os.PathLike[str] | None = None,
    *,
    greedy: bool = True,
    seed: int = 0,
    trust: bool = False,
) -> Results:
    """Records episodes of one of lightrl's meta-learning tasks, and returns the numbers of its usual figure.

    Args:
        run, env, episodes, greedy, seed, trust: as in `record_episodes`.
        out: a .png, .pdf or .svg file to draw the figure in.

    Returns:
        For a bandit, the cumulative `regret`, `thompson_regret` and `ucb_regret` by trial. For the two-step task, the
        four chances of staying, such as `rewarded_common`, and their `interaction`. For Harlow, by trial, `accuracy`
        and how often the state tells `rewarded_object` and `rewarded_side`; and the states' first two `components`.
    """
    from matplotlib.figure import Figure

    algorithm, env = opened(run, env, trust)
    if isinstance(algorithm, MultiAgent):
        raise UsageError("The analyses are of a single agent. `lightrl record` gives a team's episodes.")
    if (kind := getattr(env.target, "entry_point", env.target)) not in _ANALYSES:
        raise UsageError(
            f"There are figures for lightrl's Harlow, Bandit and TwoStep, not for {env}. Use `lightrl record`."
        )
    out = None if out is None else output_path(out, ".png", ".pdf", ".svg")
    analysis, keys = _ANALYSES[kind]
    figure = Figure(figsize=(6.4, 4.2), dpi=130, layout="constrained")
    results = analysis(record_episodes(algorithm, env, episodes, info_keys=keys, greedy=greedy, seed=seed), figure)
    if out is not None:
        drawn = io.BytesIO()
        figure.savefig(drawn, format=out.suffix[1:].lower())
        with replacing(out) as draft:
            draft.write_bytes(drawn.getvalue())
    return results


def _regret(recording: Arrays, figure: "Figure") -> Results:
    chances, trials = recording["info/chances"][:, 0], recording["valid"].shape[1]
    results = {"regret": recording["info/regret"].mean(0).cumsum()}
    results |= {f"{rule.__name__}_regret": regret_of(rule, chances, trials) for rule in (thompson, ucb)}
    axes = figure.subplots()
    for label, curve in zip(("agent", "Thompson sampling", "UCB1"), results.values(), strict=True):
        axes.plot(np.arange(1, trials + 1), curve, label=label)
    axes.set(xlabel="Trial", ylabel="Cumulative regret")
    axes.legend(frameon=False)
    return results


def thompson(wins: np.ndarray, pulls: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Thompson (1933), with a uniform prior on each arm."""
    return rng.beta(1 + wins, 1 + pulls - wins)


def ucb(wins: np.ndarray, pulls: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """UCB1 (Auer et al. 2002)."""
    some = np.maximum(pulls, 1)
    return np.where(pulls, wins / some + np.sqrt(2 * np.log(np.maximum(pulls[0].sum(), 1)) / some), np.inf)


def regret_of(rule: Callable[..., np.ndarray], chances: np.ndarray, trials: int) -> np.ndarray:
    """The mean cumulative regret of taking the arm that the rule scores highest, on these [episodes, arms] bandits."""
    rng, rows, regrets = np.random.default_rng(0), np.arange(len(chances)), []
    wins, pulls = np.zeros((2, *chances.shape))
    for _ in range(trials):
        arm = rule(wins, pulls, rng).argmax(1)
        wins[rows, arm] += rng.random(len(rows)) < chances[rows, arm]
        pulls[rows, arm] += 1
        regrets.append((chances.max(1) - chances[rows, arm]).mean())
    return np.cumsum(regrets)


def _stays(recording: Arrays, figure: "Figure") -> Results:
    stayed = recording["action"][:, 1:] == recording["action"][:, :-1]
    paid, common = recording["reward"][:, :-1] > 0, recording["info/common"][:, :-1] > 0
    chances = np.array([[_mean(stayed[(paid == a) & (common == b)]) for b in (True, False)] for a in (True, False)])
    axes = figure.subplots()
    for shift, label, heights in zip((-0.2, 0.2), ("common", "rare"), chances.T, strict=True):
        axes.bar(np.arange(2) + shift, heights, 0.4, label=f"{label} transition")
    axes.set(xticks=[0, 1], xticklabels=["Rewarded", "Unrewarded"], ylabel="Stay probability", ylim=(0, 1))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    names = ("rewarded_common", "rewarded_rare", "unrewarded_common", "unrewarded_rare")
    interaction = float(chances.ravel() @ [1, -1, -1, 1])
    return dict(zip(names, chances.ravel().tolist(), strict=True), interaction=interaction)


def _representations(recording: Arrays, figure: "Figure") -> Results:
    if "state" not in recording:
        raise UsageError("This agent has no core, so it has no state to look into.")
    shown = recording["info/objects_shown"] > 0
    onsets = shown & ~np.pad(shown, ((0, 0), (1, 0)))[:, :-1]
    if onsets.sum() < 3:
        raise UsageError("The agent hardly ever reached the objects. Train it for longer.")
    trial, state = recording["info/trial"][onsets], recording["state"][onsets].astype(float)
    trials, state = np.arange(1, int(recording["info/trials"].max()) + 1), state - state.mean(0)
    components = state @ np.linalg.svd(state[:: -(-len(state) // 2000)], full_matrices=False)[2][:2].T
    won = (recording["reward"] == 1) & shown
    results: Results = {"accuracy": np.array([(won & (recording["info/trial"] == t)).sum() for t in trials]) / len(won)}
    larger_pays, left_pays = recording["info/larger_pays"][onsets], recording["info/left_pays"][onsets]
    for name, label in (("rewarded_object", larger_pays), ("rewarded_side", left_pays)):
        results[name] = np.array([decoding_accuracy(state[trial == t], label[trial == t] > 0) for t in trials])

    figure.set_size_inches(12, 3.8)
    by_trial, by_object, curves = figure.subplots(1, 3)
    figure.colorbar(by_trial.scatter(*components.T, c=trial, s=3), label="Trial")
    by_object.scatter(*components.T, c=larger_pays, s=3, cmap="coolwarm")
    by_trial.set(xlabel="PC 1", ylabel="PC 2", title="The state as the objects appear")
    by_object.set(xlabel="PC 1", title="Red where the larger object pays")
    for (name, curve), style in zip(results.items(), ("o-", "s--", "x:"), strict=True):  # they often coincide
        legend = "correct choices" if name == "accuracy" else f"{name.replace('_', ' ')}, decoded"
        curves.plot(trials, 100 * curve, style, label=legend)
    curves.set(xlabel="Trial", ylabel="%")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return results | {"components": components, "component_trials": trial.astype(int)}


def decoding_accuracy(states: np.ndarray, labels: np.ndarray, folds: int = 5) -> float:
    """Of a ridge regression on the [N, size] states, for [N] booleans that it was not fitted to."""
    if len(labels) < 2 * folds:
        return float("nan")
    x = np.pad((states - states.mean(0)) / (states.std(0) + 1e-6), ((0, 0), (0, 1)), constant_values=1)
    x = x if x.shape[1] <= len(x) else np.linalg.qr(x.T)[1].T  # the same products, with fewer columns
    right = []
    for fold in range(folds):
        held = np.arange(len(x)) % folds == fold
        weights = np.linalg.solve(x[~held].T @ x[~held] + np.eye(x.shape[1]), x[~held].T @ (2.0 * labels[~held] - 1))
        right += ((x[held] @ weights > 0) == labels[held]).tolist()
    return float(np.mean(right))


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else float("nan")


_ANALYSES: dict[object, tuple[Callable[[Arrays, "Figure"], Results], tuple[str, ...]]] = {
    Bandit: (_regret, ("chances", "regret")),
    TwoStep: (_stays, ("common",)),
    Harlow: (_representations, ("trial", "trials", "objects_shown", "larger_pays", "left_pays")),
}
