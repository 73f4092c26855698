"""Every algorithm in `helpers.SMALL` must find these environments' known values."""

import pytest
import torch
from helpers import SMALL, is_continuous, small, uses_replay

from lightrl import Env, Linear
from lightrl.algorithms import C51, DDPG, LESSON, PQN, SAC, CrossQ
from lightrl.collect.actor import Actor
from lightrl.envs import probes

pytestmark = pytest.mark.parametrize("method", SMALL)


def train(engine, method, probe, effort=1.0, **settings):
    settings = {"lr": Linear(1e-2, after=0.5), "gamma": 0.9, "normalize_rewards": False, **settings}
    frames = 80 * 8 * SMALL[method].get("rollout_steps", 0)
    if uses_replay(method):
        frames, settings = 1400, {"tau": 0.5 if is_continuous(method) else 1, "updates_per_frame": 0.25, **settings}
    if issubclass(method, DDPG):  # at this rate the actor saturates early, and only wide noise shows it the other side
        settings |= {"exploration_noise": 1.0, "lr": Linear(3e-3, after=0.5), "critic_lr": settings["lr"]}
    if method is LESSON:  # its updates cost the most
        settings |= {"updates_per_frame": 0.15, "target_every": 2}
    if issubclass(method, SAC):  # its values would otherwise include the entropy bonus
        settings |= {"temperature": 1e-3, "learn_temperature": False}
    if issubclass(method, C51):
        settings |= {"v_min": -2.0, "v_max": 12.0, "atoms": 15}
    if method is CrossQ:  # it has no targets, and with its usual delay the actor would get too few steps
        del settings["tau"]
        settings["policy_delay"] = 1
    algorithm, env = small(method, **settings), Env(probe, continuous=is_continuous(method))
    trainer = engine(int(frames * effort), workers=0, num_envs=8)
    trainer.fit(algorithm, env)
    return algorithm, env, trainer


@torch.no_grad()
def first_value(algorithm, env):
    actor = Actor(algorithm.eval().policy, env.make(1).reset(0), 1)
    features = algorithm.policy.trunk.unroll(
        actor.inputs.map(lambda leaf: torch.from_numpy(leaf)[None]), actor.core_state
    )
    if is_continuous(type(algorithm)):
        return algorithm.critics(features, algorithm.policy.best(features)).mean().item()
    if uses_replay(type(algorithm)) or type(algorithm) is PQN:
        return algorithm.policy.head(features).max().item()
    return algorithm.critic(features).item()


@pytest.mark.parametrize(
    ("probe", "value", "effort"),
    [(probes.ConstantReward, 1.0, 1), (probes.DelayedReward, 0.81, 1), (probes.TimeLimited, 10.0, 2)],
)
def test_it_finds_the_true_value(engine, method, probe, value, effort):
    algorithm, env, _ = train(engine, method, probe, effort)
    assert first_value(algorithm, env) == pytest.approx(value, rel=0.04)


def test_it_acts_on_what_it_sees(engine, method):
    algorithm, env, trainer = train(engine, method, probes.MatchCue, 0.5)
    assert trainer.evaluate(algorithm, env)["return_mean"] > 0.9


def test_a_core_remembers_a_cue(engine, method):
    algorithm, env, trainer = train(engine, method, probes.RememberCue, 2, core="lstm")
    assert trainer.evaluate(algorithm, env, episodes=50)["return_mean"] > 0.9
