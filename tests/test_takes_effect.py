"""What a user wrote takes effect, or is refused with its cause."""

import os
from functools import partial

import numpy as np
import pytest
import torch
from helpers import SMALL, checkpoint_of, small, task_for
from torch import nn

from lightrl import Callback, Engine, Recipe, UsageError, load_policy
from lightrl.algorithms import A2C, C51, DQN, IMPALA, PPO, PQN, QRDQN, SAC, TD3, TQC, CrossQ
from lightrl.cli import main
from lightrl.networks import MinGRU, SimBa
from lightrl.policies import StochasticPolicy
from lightrl.replay import ReplayBuffer, UniformReplay, UniformSampler


def with_method(base, name):
    return type("Mine", (base,), {name: lambda self, *given: None, "__module__": __name__})


@pytest.mark.parametrize(
    ("method", "name", "hint"),
    [
        (DQN, "next_value", "Mine defines next_value"),
        (DQN, "actor_loss", "nothing in Mine calls"),
        (C51, "td_loss", "nothing in Mine calls"),
        (TQC, "next_value", "nothing in Mine calls"),
        (CrossQ, "next_value", "nothing in Mine calls"),
        (PQN, "policy_loss", "nothing in Mine calls"),
        (IMPALA, "add_targets", "nothing in Mine calls"),
        (PPO, "annotate", "nothing in Mine calls"),
        (PPO, "policy_los", "mean policy_loss"),
        (PPO, "compute_loss", "mean loss"),
        (PPO, "configure_optimizer", "mean configure_optimizers"),
        (SAC, "make_critics", "mean make_critic"),
        (SAC, "on_episode_end", "mean on_episode"),
    ],
)
def test_an_override_that_nothing_calls_is_refused(engine, method, name, hint):
    with pytest.raises(UsageError, match=hint):
        engine(8).fit(with_method(method, name)(**SMALL[method]), task_for(method))


def test_sac_refuses_an_override_for_continuous_actions_on_discrete_ones(engine):
    with pytest.raises(UsageError, match="next_value only on continuous"):
        engine(8).fit(with_method(SAC, "next_value")(), "CartPole-v1")


@pytest.mark.parametrize("base", [Callback, Engine])
@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("_on_step", "on_rollout"),
        ("on_step", "on_rollout"),
        ("on_episode_end", "on_episode"),
        ("on_evaluate", "on_evaluation"),
    ],
)
def test_a_misnamed_hook_is_refused_before_anything_is_written(engine, base, name, meant):
    trainer, mine = engine(8), with_method(base, name)
    trainer = mine(**trainer._given) if base is Engine else trainer.replace(callbacks=[mine()])
    with pytest.raises(UsageError, match=f"defines {name}, .* mean {meant}"):
        trainer.fit(A2C(), "CartPole-v1")
    assert not trainer.out.exists()


def test_a_policys_and_a_samplers_misnamed_methods_are_refused(engine):
    class Acting(PPO):
        def make_policy(self, spaces, trunk, head):
            return with_method(StochasticPolicy, "explore")(spaces, trunk, head)

    class Drawing(DQN):
        def make_replay(self, storage):
            return ReplayBuffer(storage, with_method(UniformSampler, "on_error")(), self.sample_plan)

    for method, hint in (Acting, "defines explore"), (Drawing, "mean on_errors"):
        with pytest.raises(UsageError, match=hint):
            engine(8).fit(method(), "CartPole-v1")


def through_a_function(agent, batch):
    return agent.targets(batch)


def test_methods_that_the_users_own_code_calls_are_left_alone(engine):
    called = set()

    class Helped(DQN):
        def loss(self, batch):
            self._helper(batch)
            through_a_function(self, batch)
            return super().loss(batch)

        def _helper(self, batch):
            [self.next_value(each) for each in [batch]]

        def next_value(self, batch):
            called.add("next_value")

        def targets(self, batch):
            called.add("targets")

        def on_request(self, batch):
            called.add("on_request")

        def describe(self):
            return "for the script to call"

    class Asking(Callback):
        def on_rollout(self, run, batch):
            run.algorithm.on_request(batch)

    (watcher := Callback()).on_start = lambda run: called.add("on_start")
    engine(128, callbacks=[Asking(), watcher]).fit(Helped(**SMALL[DQN]), "CartPole-v1")
    assert called == {"next_value", "targets", "on_request", "on_start"}


def test_a_setting_written_as_a_class_attribute_is_refused(engine):
    with pytest.raises(UsageError, match=r"default_settings = \{'gamma': 0.5\}"):
        engine(8).fit(type("Mine", (PPO,), {"gamma": 0.5, "__module__": __name__})(), "CartPole-v1")


@pytest.mark.parametrize(
    ("make", "hint"),
    [
        (lambda: PPO(ent_coef=0.1), "'entropy_cost'"),
        (lambda: SAC(ent_coef=0.1), "'temperature'"),
        (lambda: PPO(learning_rate=0.1), "'lr'"),
        (lambda: PPO(n_steps=8), "'rollout_steps'"),
        (lambda: DQN(train_freq=4), "'updates_per_frame'"),
        (lambda: DQN(exploration_fraction=0.1), "'exploration'"),
        (lambda: PPO(device="cpu"), r"Engine\(accelerator="),
        (lambda: PPO(policy_kwargs={}), "hidden, activation"),
        (lambda: PPO("MlpPolicy", "CartPole-v1"), r"fit\(algorithm, env\)"),
        (lambda: Engine(total_timesteps=5), "'frames'"),
        (lambda: Recipe(PPO(), "CartPole-v1").override({"algorithm.num_envs": 2}), "engine.num_envs"),
        (lambda: Recipe(PPO(), "CartPole-v1").override({"engine.lr": 2}), "algorithm.lr"),
        (lambda: Recipe(PPO(), "CartPole-v1").override({"algorithm.clip_range": 2}), "'clip'"),
        (lambda: PPO().learn(1000), r"Engine\(frames"),
        (lambda: TD3().learn(1000), r"Engine\(frames"),
    ],
)
def test_stable_baselines_names_get_ours(make, hint):
    with pytest.raises((UsageError, AttributeError), match=hint):
        make()


def test_a_core_that_reads_rewards_is_not_given_a_made_up_one(engine):
    engine(16).fit(reader := small(A2C, core="gru"), "CartPole-v1")
    engine(16).fit(blind := small(A2C, core="gru", core_inputs="action"), "CartPole-v1")
    seen = np.zeros((2, 4), "f")
    for _ in range(2):
        blind.policy.act(seen[0])
    reader.policy.act(seen[0])  # an episode's first step has no reward
    with pytest.raises(UsageError, match="reads the previous reward"):
        reader.policy.act(seen[0])
    reader.policy.reset()
    reader.policy.act_batch(seen)
    reader.policy.act_batch(seen, episode_start=[True, True])
    with pytest.raises(UsageError, match="reads the previous reward"):
        reader.policy.act_batch(seen, episode_start=[True, False])


def test_a_partial_of_a_part_needs_no_trust(engine, capsys):
    parts = {
        "core": partial(MinGRU, layers=1),
        "activation": partial(nn.LeakyReLU, 0.3),
        "optimizer": partial(torch.optim.SGD, momentum=0.9),
    }
    (trainer := engine(64, console=True)).fit(algorithm := small(PPO, **parts), "CartPole-v1")
    assert "--trust" not in capsys.readouterr().out
    loaded, seen = load_policy(trainer.out), np.ones(4, "f")
    assert (loaded.act(seen), loaded.state.tolist()) == (algorithm.policy.act(seen), algorithm.policy.state.tolist())
    assert main(["eval", str(trainer.out), "--episodes=1"]) == 0


def encoder_of_width(space, width):
    return nn.Linear(space.shape[0], width)


@pytest.mark.parametrize("code", ["os:makedirs", f"{__name__}:encoder_of_width"])
def test_a_stored_partial_of_a_function_is_not_called_without_trust(engine, tmp_path, code):
    (trainer := engine(16)).fit(small(A2C, encoder=partial(encoder_of_width, width=3)), "CartPole-v1")
    assert load_policy(trainer.out, trust=True).trunk.size == 3
    stored = checkpoint_of(trainer.out)
    stored["lightrl"]["algorithm"]["settings"]["encoder"] |= {
        "$partial": {"$code": code},
        "args": [str(tmp_path / "made")],
    }
    torch.save(stored, trainer.out / "checkpoints/last.ckpt")
    with pytest.raises(UsageError, match="--trust"):
        load_policy(trainer.out)
    assert not os.path.exists(tmp_path / "made")


@pytest.mark.parametrize(
    ("algorithm", "named"),
    [
        (C51(atoms=10**9), "atoms=1000000000"),
        (QRDQN(quantiles=10**5, hidden=(4,)), "quantiles"),
        (TQC(quantiles=10**5, hidden=(4,)), "quantiles"),
        (PPO(encoder=SimBa(10**7)), "SimBa"),
        (PPO(core=partial(MinGRU), core_size=10**7), "core_size"),
        (IMPALA(replay=UniformReplay(buffer_size=10**13)), "buffer_size"),
        (PPO(encoder=SimBa(4, blocks=10**9)), "fewer layers"),
        (DQN(hidden=(10**5,), batch_size=10**6), "batch_size"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_absurd_size_is_refused_before_it_is_allocated(engine, algorithm, named):
    with pytest.raises(UsageError, match=named):
        engine(2000).fit(algorithm, task_for(type(algorithm)))
