"""Signs that need the whole run. Healthy runs show many of them too, so those count only if the run is failing."""

import math
import statistics
from collections.abc import Iterator

from lightrl.diagnosis.alarms import large_steps
from lightrl.diagnosis.evidence import Evidence, Finding, Returns, first_value, statistic
from lightrl.runtime.text import figure

_UNIT_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)  # of a Gaussian with a deviation of 1
_USUAL = {  # values beyond these are named when a run fails
    "lr": (1e-5, 1e-2),
    "critic_lr": (1e-5, 1e-2),
    "gamma": (0.75, 1),
    "entropy_cost": (0, 0.1),
    "initial_std": (0.1, 2),
    "clip": (0.05, 0.5),
    "max_grad_norm": (0.05, math.inf),
    "buffer_size": (2000, math.inf),
    "batch_size": (16, math.inf),
    "target_every": (2, 10_000),
    "tau": (1e-3, 1),
    "updates_per_frame": (0.01, 32),
    "exploration_noise": (0.02, 1),
    "temperature": (0, 2),
    "sigma": (0.01, 5),
}


def signs_in(run: Evidence) -> list[Finding]:
    if not run.is_far_enough:
        return []
    if unpaid := _no_signal(run):  # which explains all else
        return [unpaid]
    failure = _forgetting(run) or _no_progress(run) or _no_better_fit(run)
    rules = (_policy_signs, _value_signs, _scale_signs, _other_signs)
    causes = [finding for rule in rules for finding in rule(run, failure is not None)]
    return [*causes, failure] if failure else causes


def _no_signal(run: Evidence) -> Finding | None:
    rows = run.between(0, 1, "train/return_mean")
    if run.at_first is None or run.is_contest:
        return None
    played = Returns.pooled(rows, "train")
    if played.deviation > 1e-9 * abs(played.mean) or any(each.exceed(played) for _, each in run.evaluations):
        return None
    return Finding(
        "no reward signal",
        f"All {played.episodes:,.0f} episodes of training had the same return, {figure(played.mean)}.",
        "Run `lightrl check`. If the reward is only rare, add one for progress, or set exploration=rnd or hindsight.",
    )


def _forgetting(run: Evidence) -> Finding | None:
    if len(run.evaluations) < 3 or run.at_first is None:
        return None
    (frames, best), (_, last) = max(run.evaluations, key=lambda each: each[1].mean), run.evaluations[-1]
    gain = best.mean - run.at_first.mean
    is_lost = best.exceed(last) and best.mean - last.mean > gain / 2
    if not (is_lost and best.exceed(run.at_first) and gain > 2 * run.at_first.deviation):
        return None
    return Finding(
        "forgetting",
        f"The evaluation's return rose to {figure(best.mean)} at {frames:,.0f} frames, and fell to "
        f"{figure(last.mean)}.",
        f"{_suspects(run)}Use checkpoints/best.ckpt, and lower lr or let it fall, as lr=Linear(3e-4, 0) does.",
    )


def _no_progress(run: Evidence) -> Finding | None:
    first, last, scores = run.at_first, run.at_last, [each for _, each in run.evaluations]
    if run.is_contest:
        last = scores[-1] if scores and scores[-1].mean <= 0 else None
    if first is None or last is None or last.exceed(first):
        return None
    if scores and scores[-1].exceed(first) and (len(scores) < 3 or scores[-1].exceed(scores[0])):
        return None  # exploration hides it in training
    return Finding(
        "no progress",
        f"The return was {figure(first.mean)} in the first episodes, and {figure(last.mean)} in the last quarter.",
        f"{_suspects(run)}Run `lightrl check`. Then try more frames, or search with `lightrl sweep --trials 36`.",
    )


def _no_better_fit(run: Evidence) -> Finding | None:
    """For a method that plays no episodes and bootstraps no values, so that its loss or its cost should fall."""
    if any("train/return_mean" in row or "stats/q" in row or "loss/value" in row for row in run.rows):
        return None
    rows = [[value for key, value in row.items() if key.startswith(("loss/", "stats/cost"))] for row in run.rows]
    costs = [sum(row) for row in rows if row]
    if len(costs) < 4 or run.engine.get("init_from") is not None:
        return None
    if (last := statistics.median(costs[-len(costs) // 4 :])) < costs[0] - 0.02 * abs(costs[0]):
        return None
    evidence = f"What it minimises was {figure(costs[0])} at first, and {figure(last)} in the last quarter."
    return Finding("no progress", evidence, f"{_suspects(run)}Try another lr or sigma, or more frames.")


def _suspects(run: Evidence) -> str:
    """A sentence on each setting that is far from what usually works."""
    found = ""
    for name, (low, high) in _USUAL.items():
        value = first_value(run.settings.get(name))
        is_evolution = name == "lr" and "sigma" in run.settings  # whose rates are of another kind
        if value is not None and not low <= value <= high and not is_evolution:
            found += f"Raise {name} from {value:g}. " if value < low else f"Lower {name} from {value:g}. "
    return found


def _policy_signs(run: Evidence, is_failing: bool) -> Iterator[Finding]:
    kl, early_kl, entropy = run.median("kl"), run.median("kl", 0, 0.25), run.median("entropy")
    most = run.vitals.get("most_entropy", math.nan)
    if is_failing and max(early_kl, kl) > 0.05:
        yield large_steps(max(early_kl, kl), run.settings)
    if "temperature" in run.settings:  # which holds the entropy where it is asked to be
        return
    early, first = run.median("entropy", 0, 0.25), run.median("entropy", 0, 0.1)
    size = run.vitals.get("continuous_actions", math.nan)
    spread = math.exp(min(early if is_failing else first, 50) / size - _UNIT_ENTROPY)
    if spread < (0.05 if is_failing else 0.03) and run.at_first is not None:
        evidence = f"Early in training the noise on actions was {spread:.2g}, where half their range is 1."
        yield Finding("no exploration", evidence, "Raise initial_std to 0.5, or raise entropy_cost.")
    elif is_failing and early < 0.05 * most:
        evidence = f"The entropy was {early:.2g} in the first quarter, out of a possible {most:.2g}."
        yield Finding("no exploration", evidence, "Lower lr, or raise entropy_cost.")
    elif kl < 1e-6 and all((statistic(row, "kl") or 0) < 1e-6 for row in run.rows) and run.at_first is not None:
        evidence = f"The updates on one rollout moved the policy by a KL of {kl:.1g}, where about 0.01 is usual."
        yield Finding("frozen policy", evidence, "Raise lr.")
    elif is_failing and entropy > 0.99 * most:
        evidence = f"The policy is still uniform, with an entropy of {entropy:.3g} out of {most:.3g}."
        yield Finding("frozen policy", evidence, "Raise lr, or lower entropy_cost.")


def _value_signs(run: Evidence, is_failing: bool) -> Iterator[Finding]:
    if is_failing and (explained := run.median("explained_variance")) < 0.1:
        evidence = f"The critic explains {max(explained, 0):.0%} of the variance of returns."
        yield Finding("blind critic", evidence, "See that the observation shows the state, or give the policy a core.")
    lr, has_q = first_value(run.settings.get("lr")), not math.isnan(run.median("q"))
    if has_q and lr is not None and lr < 1e-6 and run.at_first is not None:
        yield Finding("frozen values", f"At a rate of {lr:g}, the weights hardly move.", "Raise lr to 1e-4 or more.")
    dead = run.vitals.get("dead_units", 0)
    if (is_failing or has_q) and dead > (0.8 if is_failing or _suspects(run) else 0.97):
        evidence = f"{dead:.0%} of the units of one layer get no gradient any more."
        yield Finding("dead units", evidence, _suspects(run).strip() or "Lower lr.")
    if (clipped := run.median("clipped")) > (0.001 if is_failing else 0.02):
        evidence = f"Targets overshoot the atoms by {clipped:.1%} of their range on average."
        yield Finding("clipped values", evidence, "Widen v_min and v_max, or leave them out.")


def _scale_signs(run: Evidence, is_failing: bool) -> Iterator[Finding]:
    limit, rows = 10 if is_failing else 100, run.between(0, 1, "train/return_mean")
    reward = statistics.median([abs(row["train/return_mean"]) / row.get("train/length_mean", 1) for row in rows] or [0])
    is_raw = run.settings.get("normalize_rewards") is False and not run.settings.get("clip_rewards")
    if is_raw and (size := reward * (first_value(run.settings.get("reward_scale")) or 1)) > limit:
        evidence = f"A step's reward is about {figure(size)}, and networks fit values near 1 best."
        yield Finding("large rewards", evidence, "Leave normalize_rewards at its default.")
    if (largest := run.vitals.get("largest_input", 0)) > limit:
        evidence = (
            f"A feature of the observation is about {figure(largest)}, and networks learn best from values near 1."
        )
        yield Finding("large observations", evidence, "Set normalize_observations=True.")


def _other_signs(run: Evidence, is_failing: bool) -> Iterator[Finding]:
    if (temperature := run.median("temperature")) > (3 if is_failing else 100):
        evidence = f"The temperature is {figure(temperature)}, so the policy ignores the reward."
        yield Finding("high temperature", evidence, "Lower target_entropy, temperature or lr.")
    length = statistics.median([row["train/length_mean"] for row in run.between(0, 1, "train/length_mean")] or [1])
    if (gamma := first_value(run.settings.get("gamma"))) is not None and gamma < 0.6 and length > 10:
        evidence = (
            f"With gamma={gamma:g} it looks about {1 / (1 - gamma):.2g} steps ahead, of an episode's {length:.0f}."
        )
        yield Finding("short horizon", evidence, "Raise gamma to 0.99, unless an action affects only its own reward.")
    strategy = run.settings.get("exploration")
    epsilon = (
        first_value(strategy["settings"].get("epsilon"))
        if isinstance(strategy, dict) and "settings" in strategy
        else None
    )
    if is_failing and epsilon is not None and epsilon < 0.02 and "weight_noise" not in run.settings:
        evidence = f"Epsilon starts at {epsilon:g}, so the policy hardly ever tries another action."
        yield Finding("no exploration", evidence, "Leave exploration at its default.")
    if is_failing and (rho := run.median("rho")) < 0.5:
        evidence = f"V-trace keeps {rho:.0%} of each step, since the policy has moved on from the one that acted."
        yield Finding("stale rollouts", evidence, "Lower lr, publish_every or the share of replay.")
    terms = [row["loss/kl"] for row in run.between(0.75, 1, "loss/kl") if "loss/reconstruction" in row]
    if terms and (nats := statistics.median(terms) / (first_value(run.settings.get("beta")) or 1e-9)) < 0.05:
        evidence = f"A code carries {nats:.1g} nats about its example."
        yield Finding("posterior collapse", evidence, "Lower beta, or let it rise from 0.")
