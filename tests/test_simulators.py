"""Environments that give tensors."""

import gc
import subprocess
import sys
import threading
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import StopAt, Witness, built, checkpoint_of, collector_for, same_weights, small
from simulators import (
    DIALECTS,
    LOSING,
    PRIVILEGED,
    Choosing,
    Ground,
    IsaacLab,
    LeggedGym,
    Lure,
    Mjlab,
    NextStep,
    OnRequest,
    Overwriting,
    RslRl,
    SameStep,
    Terrain,
    TorchRL,
)
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, InitTracker, StepCounter, TransformedEnv, check_env_specs

from lightrl import Callback, Env, RunError, UsageError, load_policy
from lightrl.algorithms import A2C, CEM, DQN, IMPALA, PPO, SAC, TD3
from lightrl.collect.collector import ArrayCollector, RolloutPlan
from lightrl.collect.source import WorkerSpec
from lightrl.collect.tensor_collector import open_collector
from lightrl.envs import simulators
from lightrl.envs.checker import check
from lightrl.envs.spaces import named_leaves
from lightrl.policies import PolicyModule, StochasticPolicy
from lightrl.replay import ReplayBuffer, SamplePlan, Storage, UniformSampler
from lightrl.runtime import noise


@pytest.fixture(autouse=True)
def _closed():
    yield
    simulators.close_all()


class Pushing(StochasticPolicy):
    def choose(self, features, mask, explore):
        return (features[..., 2:] / 4).tanh(), {}


class Scripted(PPO):
    def make_policy(self, spaces, trunk, head):
        return Pushing(spaces, trunk, head)


def collect(algorithm, env, steps, kind=open_collector):
    policy, placement = built(algorithm, env).policy, WorkerSpec(env, 0, 1, 3, 3, torch.device("cpu"))
    noise.seed(0)
    collector = kind(policy, RolloutPlan(steps, info_keys=("cost",)), placement)
    with closing(collector):
        return collector.rollout(), collector.episodes


def in_step(dialect, **arguments):
    return Env(dialect, stagger_episodes=False, **arguments)


def leaf(observation):
    return next(iter(named_leaves(observation).values()))


@pytest.mark.parametrize("dialect", DIALECTS[1:])
def test_every_dialect_stores_the_same_transitions(dialect):
    def stored(dialect):
        steps = 14 if dialect is NextStep else 12
        batch, episodes = collect(Scripted(normalize_observations=False), in_step(dialect, num_envs=3, limit=5), steps)
        return batch[batch["weight"] > 0], [each[:2] for each in episodes]

    (ours, episodes), (reference, expected) = stored(dialect), stored(SameStep)
    assert len(ours) == 36 and len(episodes) == 6 and episodes == expected
    for key in ("action", "is_init", ("next", "reward"), ("next", "truncated"), ("next", "info", "cost")):
        assert torch.equal(ours[key], reference[key]), key
    lost, seen = ours["next", "lost"], leaf(ours["observation"])
    assert torch.equal(seen, reference["observation"]) and not ours["next", "terminated"].any()
    assert torch.equal(lost, ours["next", "truncated"] & (dialect in LOSING))
    assert torch.equal(leaf(ours["next", "observation"]), seen.where(lost[:, None], reference["next", "observation"]))


@pytest.mark.parametrize("simulator", [SameStep, Overwriting])
@pytest.mark.parametrize("settings", [{}, {"core": "gru", "frame_stack": 2, "time_aware": True}])
def test_a_rollout_is_that_of_the_collector_of_arrays(settings, simulator):
    algorithm, env = small(PPO, **settings), in_step(simulator, num_envs=3, limit=5)
    (ours, episodes), (theirs, expected) = (
        collect(algorithm, env, 12, kind) for kind in (open_collector, ArrayCollector)
    )
    for key, values in theirs.items(True, True):
        torch.testing.assert_close(ours[key], values, msg=str(key), atol=1e-5, rtol=1e-5)
    assert [each.metrics for each in episodes] == [each.metrics for each in expected]
    assert ("success" in episodes[0].metrics) == (simulator is SameStep)


def test_a_lost_end_bootstraps_from_its_own_step_and_replay_leaves_it_out():
    algorithm = small(PPO, core="lstm", frame_stack=2)
    batch, _ = collect(algorithm, in_step(IsaacLab, num_envs=1, limit=5), 12)
    value, lost = algorithm.critic(algorithm.features(batch)).squeeze(-1).detach(), batch["next", "lost"]
    torch.testing.assert_close(algorithm.next_values(batch["next"], value)[lost], value[lost])
    replay = ReplayBuffer(Storage(12, 1), UniformSampler(), SamplePlan(0.5, n_step=3))
    replay.add(batch.exclude("state", "feedback"))
    sample = replay.gather(torch.arange(5).numpy())
    assert sample["weight"].flatten().tolist() == [1, 1, 1, 1, 0]
    assert sample["next", "discount"].flatten().tolist()[:4] == [0.125, 0.125, 0.25, 0.5]


@pytest.mark.parametrize("dialect", PRIVILEGED)
def test_privileged_observations_reach_the_critic_alone(engine, dialect):
    trainer = engine(64, num_envs=4, eval_every=64, eval_episodes=1, callbacks=[witness := Witness()])
    trainer.fit(small(PPO, privileged_keys="critic", normalize_observations=False), Env(dialect, limit=5))
    seen = witness.rollouts[0]["observation"]
    torch.testing.assert_close(seen["critic"][..., 0].cos(), seen["policy"][..., 0])
    assert load_policy(trainer.out).act({"policy": np.zeros(3)}).shape == (1,)


def test_a_step_of_no_known_form_is_refused(engine):
    class Short(RslRl):
        def step(self, action):
            return super().step(action)[:3]

    with pytest.raises(UsageError, match="step gave 3 values"):
        engine(64).fit(small(PPO), Short)


def once(kind):
    """A function that makes one of these, and fails from then on."""
    made = []

    def make(num_envs):
        assert not made, "There can be only one"
        made.append(kind(num_envs))
        made[0].lock = threading.Lock()
        return made[0]

    return make


def held(kind):
    simulator = kind(40)
    return lambda: simulator


@pytest.mark.parametrize(
    "source",
    [lambda: Ground, lambda: Terrain, lambda: once(Ground), lambda: once(Terrain), lambda: held(Ground)],
    ids=["second", "counting", "once", "counting-once", "held"],
)
def test_evaluation_scores_all_rows_and_leaves_training_as_it_is(engine, source):
    trained = []
    for every in (None, 320):
        trainer = engine(1920, num_envs=40, eval_every=every, callbacks=[witness := Witness()])
        trainer.fit(algorithm := small(A2C), source())
        trained.append((algorithm, torch.cat(witness.rollouts, 1)["observation"], witness.episodes))
    (one, seen, episodes), (other, seen_too, episodes_too) = trained
    assert same_weights(one, other) and torch.equal(seen, seen_too) and episodes == episodes_too
    scores = [(each["episodes"], each["return_mean"], each["length_mean"]) for _, each in witness.evaluations]
    assert len(scores) >= 4 and set(scores) == {(40, 19.5, 12)} and witness.evaluations[-1][0] == 1920


@pytest.mark.parametrize(
    "settings", [{"workers": 1}, {"evaluators": 1}, {"eval_env": Env(Terrain, stagger_episodes=False)}]
)
def test_a_simulator_apart_from_trainings_has_its_rows(engine, settings):
    results = engine(640, num_envs=40, eval_every=320, **settings).fit(small(A2C), Terrain)["evaluation"]
    assert (results["episodes"], results["return_mean"]) == (40, 19.5)


def test_few_rows_are_scored_by_several_training_episodes_each(engine):
    engine(256, num_envs=2, eval_every=128, eval_episodes=5, callbacks=[witness := Witness()]).fit(small(A2C), Terrain)
    assert [(each["episodes"], each["return_mean"]) for _, each in witness.evaluations] == [(6, 0.5)] * 2


def test_evolution_is_not_disturbed_either(engine):
    first, second = (CEM(population=4, hidden=4) for _ in range(2))
    engine(200).fit(first, Terrain)
    assert engine(200, eval_every=50).fit(second, Terrain)["evaluation"]["length_mean"] == 12
    assert same_weights(first, second)


def test_the_last_evaluation_costs_no_level_and_the_run_can_be_extended_exactly(engine):
    whole, short = (engine(frames, num_envs=4, eval_every=128) for frames in (256, 128))
    whole.fit(one := small(A2C), Terrain)
    assert simulators._in_use[0][1].env.simulator.levels.min() >= 20 + 64 // 12 + 1
    short.fit(small(A2C), Terrain)
    short.replace(frames=256).fit(other := small(A2C), Terrain, resume="auto")
    assert same_weights(one, other)


@pytest.mark.parametrize(
    ("env", "score"), [(Terrain, 101.5), (Env(Terrain, single_instance=False), 1.5), (Ground, 1.5)]
)
def test_what_a_run_has_set_is_left_out_of_the_evaluation_that_chooses_the_best(engine, env, score):
    class Easier(Callback):
        def on_start(self, run):
            run.envs.set_attr("bonus", 100.0)

        def on_evaluation(self, run, results):
            assert run.envs.get_attr("bonus") == [100.0]

    summary = engine(256, num_envs=4, eval_every=128, callbacks=[witness := Witness(), Easier()]).fit(small(A2C), env)
    assert [each["return_mean"] for _, each in witness.evaluations] == [score, 1.5] and summary["best_return"] == 1.5


def test_the_only_simulator_is_refused_to_a_hook_and_serves_later_calls(engine):
    class Playing(Callback):
        def on_rollout(self, run, batch):
            with pytest.raises(UsageError, match="in use for training"):
                trainer.evaluate(run.algorithm, make)

    trainer, make = engine(32, num_envs=4, callbacks=[Playing()]), once(Terrain)
    trainer.fit(algorithm := small(A2C), make)
    with pytest.warns(UserWarning, match="the earlier one is used"):
        results = trainer.evaluate(algorithm, make, episodes=7)
    assert (results["episodes"], results["return_mean"], results["length_mean"]) == (8, 1.5, 12)


def test_a_lone_environment_that_cannot_be_saved_still_ends_its_episodes(engine):
    class Lone(gym.Wrapper):
        def __init__(self):
            assert self.lock.acquire(blocking=False)
            super().__init__(gym.make("Pendulum-v1", max_episode_steps=20))
            self.held = self.lock

        def close(self):
            self.lock.release()

    Lone.lock, witness = threading.Lock(), Witness()
    summary = engine(80, num_envs=1, eval_every=8, eval_episodes=1, callbacks=[witness]).fit(small(A2C), Lone)
    assert summary["episodes"] == 3 and [frames for frames, _ in witness.evaluations] == [24, 48, 72, 80]


def test_an_episode_that_nothing_can_end_is_cut(engine):
    class Endless(RslRl):
        seed = episode_length_buf = None

        def __init__(self, num_envs):
            self.num_envs, self.obs = num_envs, torch.zeros(num_envs, 3)

        def step(self, action):
            return self.get_observations(), torch.ones(self.num_envs), torch.zeros(self.num_envs), {}

    trainer = engine(32, num_envs=2, eval_every=32, eval_episodes=4, eval_max_steps=9)
    results = trainer.fit(small(A2C), Endless)["evaluation"]
    assert (results["cut_episodes"], results["return_mean"]) == (4, 9)


def test_first_episodes_are_staggered_and_the_short_ones_are_not_reported():
    batch, episodes = collect(small(PPO), Env(Terrain, num_envs=240), 24)
    ends = batch["next", "done"].sum(0)
    assert ends.min() > 5 and ends.max() < 40 and {each.length for each in episodes} == {12}
    assert collect(small(PPO), in_step(Terrain, num_envs=240), 12)[0]["next", "done"][:, -1].all()


@pytest.mark.parametrize("dialect", [Ground, lambda: gym.make_vec("CartPole-v1", 2)])
def test_staggering_that_cannot_be_done_is_refused(dialect):
    with pytest.raises(UsageError, match="stagger_episodes"):
        Env(dialect, stagger_episodes=True).make(2)


class OneLure(gym.Wrapper):
    """As ManiSkill's wrapper for one environment of arrays."""

    def __init__(self):
        super().__init__(
            type("Bare", (gym.Env,), {"num_envs": 1, "single_action_space": None, "__module__": "mani_skill"})()
        )
        self.lure, self.observation_space, self.action_space = (
            Lure(1),
            Lure.single_observation_space,
            Lure.single_action_space,
        )

    def reset(self, **given):
        return self.lure.reset()[0][0].numpy(), {}

    def step(self, action):
        _, *signals, info = self.lure.step(torch.tensor(action)[None])
        last = {name: each.item() for name, each in info["final_info"].items()}
        return info["final_observation"][0].numpy(), *(each.item() for each in signals), last


@pytest.mark.parametrize("source", [Lure, OneLure, lambda num_envs: gym.vector.SyncVectorEnv([OneLure] * num_envs)])
@pytest.mark.parametrize(
    ("push", "stated", "is_terminal"), [(1, {}, False), (-1, {}, True), (1, {"bootstrap_success": False}, True)]
)
def test_maniskills_success_is_bootstrapped_through_and_its_failure_is_not(source, push, stated, is_terminal):
    envs = Env(source, **stated).make(2)
    envs.reset(0)
    *_, last = (envs.step(np.full((2, 1), push, np.float32)) for _ in range(4))
    assert last.terminated.tolist() == (~last.truncated).tolist() == [is_terminal] * 2
    assert last.final_observation.values.tolist() == [[push]] * 2


@pytest.mark.parametrize(("stated", "success"), [({}, 1), ({"bootstrap_success": False}, 0)])
def test_ppo_learns_to_succeed_only_if_it_bootstraps(engine, stated, success):
    trainer = engine(12_000, num_envs=64, eval_every=12_000)
    algorithm = PPO(rollout_steps=10, epochs=4, hidden=16, lr=3e-3, gamma=0.9)
    assert trainer.fit(algorithm, Env(Lure, **stated))["evaluation"]["success"] == success


@pytest.mark.parametrize(("method", "clip", "deviation"), [(PPO, 100.0, 1.3), (PPO, 0.01, 0.01), (TD3, 100.0, 0.58)])
def test_clip_actions_clips_and_does_not_scale(engine, method, clip, deviation):
    class Clipping(RslRl):
        clip_actions, single_action_space = clip, gym.spaces.Box(-clip, clip, (1,))

        def step(self, action):
            actions.append(action.clone())
            return super().step(action)

    actions, trainer = [], engine(256, num_envs=256)
    trainer.fit(small(method), Clipping)
    assert actions[0].std().item() == pytest.approx(deviation, rel=0.15)
    assert load_policy(trainer.out).spaces.actions.to_env(np.ones((1, 1))).item() == pytest.approx(min(clip, 1))


@pytest.mark.parametrize(("key", "workers"), [("log", 0), ("episode", 2)])
def test_the_simulators_log_is_averaged_into_the_metrics(engine, key, workers):
    class Logging(RslRl):
        count, kept = 0, torch.zeros(())

        def step(self, action):
            *others, extras = super().step(action)
            self.count += 1
            log = {"Reward/count": self.kept.fill_(self.count), "rows": torch.tensor([1, 2]), "name": "text"}
            log |= {"sometimes": 3 if self.count % 2 else float("nan"), "never": torch.zeros(0), "in": {"side": 4.0}}
            return *others, extras | {key: log}

    engine(32, num_envs=4, workers=workers, callbacks=[witness := Witness()]).fit(small(A2C), Logging)
    logged = {name: value for name, value in witness.rows[-1].items() if name.startswith("env/")}
    assert logged == {"env/Reward/count": 4.5, "env/rows": 1.5, "env/sometimes": 3, "env/in/side": 4}


@pytest.mark.parametrize(("declared", "resets"), [({}, 2), ({"accepts_empty_reset_mask": True}, 12)])
def test_a_reset_is_asked_for_only_when_a_row_has_ended(declared, resets):
    class Counting(OnRequest):
        metadata = OnRequest.metadata | declared

        def reset(self, *, seed=None, options=None):
            asked.extend([options] if options else [])
            return super().reset(seed=seed, options=options)

    asked = []
    assert len(collect(small(PPO), in_step(Counting, num_envs=3, limit=5), 12)[1]) == 6 and len(asked) == resets


@pytest.mark.parametrize(("settings", "arguments"), [({"num_envs": 10**9}, {}), ({}, {"num_envs": 10**9})])
def test_an_absurd_number_of_rows_is_refused_before_any_is_made(engine, settings, arguments):
    def make(num_envs):
        pytest.fail("It was made.")

    with pytest.raises(UsageError, match="1,000,000,000 environments would take"):
        engine(64, **settings).fit(small(PPO), Env(make, **arguments))


@pytest.mark.parametrize(
    ("method", "dialect", "settings", "run"),
    [
        (PPO, RslRl, {"core": "lstm", "desired_kl": 0.01}, {"eval_every": 128, "eval_episodes": 2}),
        (SAC, IsaacLab, {"n_step": 2, "updates_per_frame": 0.1, "action_bound": 2}, {}),
        (TD3, TorchRL, {"updates_per_frame": 0.1, "frame_stack": 2}, {}),
        (IMPALA, NextStep, {}, {"workers": 2, "asynchronous": False}),
    ],
)
def test_it_resumes_exactly(engine, method, dialect, settings, run):
    whole, stopped, env = engine(320, num_envs=4, **run), engine(320, num_envs=4, **run), Env(dialect, limit=11)
    whole.fit(small(method, **settings), env)
    stopped.replace(callbacks=[StopAt(128)]).fit(small(method, **settings), env)
    stopped.fit(small(method, **settings), env, resume="auto")
    assert same_weights(*(checkpoint_of(each.out)["state_dict"] for each in (whole, stopped)))
    assert load_policy(whole.out).spaces.actions.bounded == (method is not PPO)


def test_ppo_solves_it_without_final_observations(engine):
    algorithm = PPO(gamma=0.9, lr=2e-3, rollout_steps=16, batch_size=1024, epochs=6)
    trainer = engine(200_000, num_envs=256, eval_episodes=64)
    trainer.fit(algorithm, RslRl)
    assert trainer.evaluate(algorithm, RslRl)["return_mean"] > -300  # random play gets -1,200


@pytest.mark.parametrize("algorithm", [small(DQN, exploration="epsilon_z"), CEM(population=4)])
def test_gymnasiums_own_conversion_to_torch(engine, algorithm):
    def make(num_envs):
        return ToTorch(gym.make_vec("CartPole-v1", num_envs, "sync"))

    summary = engine(200, eval_every=200, eval_episodes=2).fit(algorithm, make)
    assert algorithm.spaces.on_device and summary["evaluation"]["length_mean"] == summary["evaluation"]["return_mean"]


class ToTorch(gym.vector.VectorWrapper):
    def reset(self, **given):
        return torch.tensor(self.env.reset(**given)[0]), {}

    def step(self, actions):
        return *map(torch.tensor, self.env.step(actions.numpy())[:4]), {}


def test_a_nan_is_named(engine):
    class Breaking(SameStep):
        def move(self, action):
            self.spin[2] /= self.episode_length_buf[2] < 3
            self.spin[2] *= self.spin[2].isfinite()
            return super().move(action)

    with pytest.raises(RunError, match=r"\(environment 2\) gave a NaN or infinite observation at its step 4"):
        engine(200).fit(small(PPO), in_step(Breaking))


@pytest.mark.parametrize("dialect", [RslRl, LeggedGym, NextStep])
def test_check_understands_them(dialect):
    report = check(Env(dialect, limit=5))
    assert not report.problems and set(report.lengths) == {5} and report.spaces.on_device


ADAPTED = [each for each in (*DIALECTS, Choosing, Lure) if not issubclass(each, EnvBase)]


@pytest.mark.parametrize("simulator", ADAPTED)
def test_each_adapter_is_a_torchrl_environment_that_meets_its_specs(simulator):
    envs = Env(simulator, **{} if simulator is Lure else {"limit": 2}).make(3)  # so that episodes end in the check
    for shown in (False, True):
        envs.show_critic(shown)
        check_env_specs(envs.env, seed=0, break_when_any_done="both")
    assert (simulator in PRIVILEGED) == (("observation", "critic") in envs.env.observation_keys)


@pytest.mark.parametrize("simulator", [SameStep, OnRequest, NextStep, Mjlab, RslRl])
def test_an_adapter_steps_alike_without_its_one_override(simulator):
    def rollout(wrap):
        simulators.close_all()
        env = wrap(Env(simulator, limit=3).make(3).env)
        env.set_seed(1)
        push = lambda tensordict: tensordict.set("action", torch.full((3, 1), 0.5))  # noqa: E731
        return env.rollout(10, push, break_when_any_done=False)

    ours, stock = rollout(lambda env: env), rollout(lambda env: TransformedEnv(env, StepCounter()))
    assert ours["next", "done"].sum() >= 9
    for key, values in ours.items(True, True):
        assert torch.equal(stock[key], values), key


def test_a_users_own_environment_is_stepped_unwrapped_by_the_stock_collector(engine):
    class Watched(TorchRL):
        def step_and_maybe_reset(self, tensordict):
            callers.append(sys._getframe(1).f_locals["self"])
            return super().step_and_maybe_reset(tensordict)

    callers, env = [], Watched(4, limit=5)
    env.is_closed = False
    engine(64).fit(small(PPO), lambda: env)
    (collector,) = set(callers)
    assert len(callers) == 16 and type(collector) is Collector
    assert collector.env is env and isinstance(collector.policy, PolicyModule)
    del collector, callers[:]
    gc.collect()
    assert not env.is_closed  # as torchrl would have it, once its collector is gone


def test_masks_and_actions_of_several_parts_pass_through_the_adapter():
    batch, _ = collect(small(PPO), in_step(Choosing, num_envs=3, limit=5), 12)
    chosen = batch["action"][..., 0].long()
    assert batch["action_mask"].gather(-1, chosen[..., None]).all() and set(chosen.flatten().tolist()) == {0, 1, 2}
    torch.testing.assert_close(
        batch["next", "info", "cost"], 2 * batch["action"][..., 1].abs().clamp(max=1) * chosen / 2
    )


def test_a_run_without_a_simulator_does_not_import_torchrl(tmp_path):
    program = f"""
import sys, gymnasium, lightrl.experiments
from lightrl import Engine
from lightrl.algorithms import A2C
engine = Engine(frames=64, workers=0, eval_every=64, eval_episodes=1, console=False, out={str(tmp_path / "run")!r})
engine.fit(A2C(), lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs))
assert "torchrl" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_torchrl_rolls_a_policy_out_as_act_does():
    policy, env = collector_for(small(PPO, core="lstm"), "Pendulum-v1", 1, 1).policy, TorchRL(2)
    env.set_seed(0)
    rollout = TransformedEnv(env, InitTracker()).rollout(5, PolicyModule(policy))[1]
    rewards = [0.0, *rollout["next", "reward"].flatten().tolist()]
    actions = [
        policy.act(seen.numpy(), reward).item() for seen, reward in zip(rollout["observation"], rewards, strict=False)
    ]
    assert rollout["action"].flatten().tolist() == pytest.approx(actions, abs=1e-6)
