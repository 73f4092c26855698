import inspect

import numpy as np
import pytest
import torch
from helpers import (
    Counting,
    Witness,
    built,
    collector_for,
    is_continuous,
    replayed,
    same_weights,
    small,
    task_for,
    uses_replay,
)
from torch import nn

from lightrl import Env, Linear, RunError, UsageError, load_policy
from lightrl.algorithms import (
    A2C,
    A3C,
    DDPG,
    DDQN,
    DQN,
    DRQN,
    IMPALA,
    LESSON,
    METHODS,
    PPO,
    PQN,
    QRDQN,
    SAC,
    TD3,
    TQC,
    VPG,
    CrossQ,
    Rainbow,
)
from lightrl.algorithms.base import Loss
from lightrl.fast.switch import fast_paths
from lightrl.networks.architecture import CORES


class Squash(nn.Tanh):
    def __init__(self, space):
        super().__init__()


# Another value for every setting, and whatever else must be on for it to matter.
CHANGES = {
    "lr": 0.02, "critic_lr": 0.02, "gamma": 0.5, "rollout_steps": 4, "hidden": (8,), "activation": "elu",
    "core": "gru", "core_size": 4, "core_inputs": ("action",), "encoder": Squash, "frame_stack": 2, "time_aware": True,
    "optimizer": "rmsprop", "betas": (0.5, 0.9), "max_grad_norm": 1e-3, "gae_lambda": 0.3, "value_lambda": 0.3,
    "entropy_cost": 0.5, "value_cost": 5.0, "initial_std": 0.1, "epochs": 3, "batch_size": 16, "clip": 1e-4,
    "bounds_cost": 10.0,
    "value_clip": 1e-4, "target_kl": 1e-9, "sequence_length": 4, "buffer_size": 40, "warmup_frames": 70,
    "updates_per_frame": 0.4, "n_step": 4, "priority_exponent": 0.1, "importance_exponent": 0.0, "burn_in": 6,
    "tau": 0.3, "exploration_noise": 0.5, "policy_delay": 4, "target_noise": 0.05, "target_noise_clip": 0.01,
    "temperature": 0.1, "target_entropy": 5.0, "optimizer_eps": 0.1, "huber": 0.1, "target_every": 3,
    "reward_scale": 0.1, "exploration": "rnd", "options": ("greedy", "random"), "rnd_scale": 5.0,
    "novelty_scale": 0.01, "novelty_lr": 0.1, "inverse_temperature": 0.0, "rho_max": 0.5, "trace_max": 0.5,
    "replay": "attentive", "feature_size": 1, "policy_cloning_cost": 5.0, "value_cloning_cost": 5.0,
    "trust_region": 1e-6, "clip_rewards": "sign", "desired_kl": 1e-3, "atoms": 5, "v_min": -1.0, "v_max": 1.0,
    "weight_noise": 0.1, "quantiles": 5, "dropped_quantiles": 0, "q_lambda": 0.1, "normalize_rewards": True,
}  # fmt: skip
TESTED_ELSEWHERE = {
    *("image_layout", "replay_device", "replay_folder", "compress", "info_keys", "privileged_keys", "action_bound"),
    *("max_elements", "max_edges", "hindsight", "demonstrations", "demonstration_share"),
}
NEEDS = {
    "bounds_cost": {"lr": 0.3},  # so that a mean soon leaves its bounds
    "sum_losses": {"max_grad_norm": None, "optimizer_eps": 0.1},  # clipping and Adam both undo a loss's scale
    **{name: {"core": "lstm"} for name in ("core_size", "core_inputs", "sequence_length", "burn_in")},
    **{name: {"prioritized": True} for name in ("priority_exponent", "importance_exponent")},
}


@pytest.mark.parametrize("method", [A3C, PPO, IMPALA, TD3, SAC, DQN, LESSON, PQN, Rainbow, QRDQN, TQC, CrossQ])
def test_every_setting_changes_what_is_learned(engine, method):
    def weights(**settings):
        wide = {"huber": 5.0}  # beyond its reach, errors of any size have the same gradient
        settings = {DQN: wide, QRDQN: wide, PQN: {"rollout_steps": 16, "sequence_length": 2}}.get(method, {}) | settings
        algorithm, task = (
            small(method, **settings),
            task_for(method) if uses_replay(method) or method is PQN else "Pendulum-v1",
        )
        engine(256 if method is IMPALA else 96, workers=0, num_envs=2).fit(algorithm, Env(task, max_episode_steps=11))
        return algorithm.state_dict()

    baselines, defaults = {}, small(method).settings
    names = set(inspect.signature(method).parameters) - TESTED_ELSEWHERE
    if base := {Rainbow: DQN, QRDQN: DQN, TQC: SAC, CrossQ: SAC}.get(method):
        names -= set(inspect.signature(base).parameters) - {"double", "dueling", "huber", "prioritized"}
    for name in names:
        needs = NEEDS.get(name, {})
        if str(needs) not in baselines:
            baselines[str(needs)] = weights(**needs)
        before = baselines[str(needs)]
        after = weights(**needs, **{name: not defaults[name] if isinstance(defaults[name], bool) else CHANGES[name]})
        trained = [key for key in before if key.endswith("weight")]
        assert any(not torch.equal(before[key], after.get(key, torch.empty(0))) for key in trained), name


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("method", [VPG, PPO, IMPALA, DDPG, TD3, SAC, DRQN, LESSON, Rainbow, QRDQN, PQN, TQC, CrossQ])
def test_every_core_is_trained_by_every_method(engine, method, core):
    algorithm = built(small(method, core=core), task_for(method))
    before = [parameter.clone() for parameter in algorithm.policy.parameters()]
    engine(80, workers=0, num_envs=2).fit(algorithm, task_for(method))
    assert not any(map(torch.equal, before, algorithm.policy.parameters()))


@pytest.mark.parametrize("core", [None, *CORES])
@pytest.mark.parametrize("method", [A2C, PPO, TD3, SAC, DDQN, LESSON])
def test_losses_make_no_tensor_on_another_device(method, core):
    algorithm = small(method, core=core, normalize_observations=True, normalize_rewards=True)
    env = task_for(method)
    batch = replayed(algorithm, env, 4) if uses_replay(method) else collector_for(algorithm, env, 2, 16).rollout()
    algorithm, batch = algorithm.to("meta"), batch.to("meta")
    losses = [algorithm.loss(batch)]
    if is_continuous(method):
        losses.append(algorithm.actor_loss(batch, losses[0].outputs["features"]))
    assert all(loss.total(batch["weight"]).is_meta for loss in losses)


@pytest.mark.gpu
@pytest.mark.parametrize(("workers", "worker_devices"), [(0, ()), (0, ("cpu",)), (2, ("cpu", "cuda"))])
@pytest.mark.parametrize("method", [PPO, IMPALA, SAC, LESSON])
def test_training_and_resuming_on_a_gpu(engine, method, workers, worker_devices):
    settings = {
        "accelerator": "gpu",
        "workers": workers,
        "worker_devices": worker_devices,
        "num_envs": 2,
        "eval_every": 64,
        "asynchronous": False,
    }
    first = engine(128, **settings)
    first.fit(small(method, core="lstm"), task_for(method))
    summary = engine(256, out=first.out, **settings).fit(small(method, core="lstm"), task_for(method), resume=first.out)
    assert summary["frames"] == 256 and np.isfinite(summary["evaluation"]["return_mean"])


@pytest.mark.parametrize("steps", [65, 1])
def test_ppo_copes_with_a_minibatch_of_one(engine, steps):
    algorithm = PPO(rollout_steps=steps, batch_size=64, epochs=2)
    summary = engine(2 * steps, num_envs=1).fit(algorithm, "CartPole-v1")
    assert summary["updates"] == (8 if steps == 65 else 4)
    assert all(parameter.isfinite().all() for parameter in algorithm.parameters())


@pytest.mark.parametrize("core", [None, "lstm", "episodic"])
def test_ppo_starts_each_rollout_at_a_ratio_of_one(engine, core):
    witness = Witness()
    algorithm = PPO(core=core, rollout_steps=32, sequence_length=8, epochs=1, batch_size=256, lr=1e-2)
    engine(1024, callbacks=[witness], log_every=1).fit(algorithm, "CartPole-v1")
    assert max(row["stats/kl"] for row in witness.rows) < 1e-7


@pytest.mark.parametrize(
    ("method", "names"),
    [(PPO, "kl clip_fraction explained_variance entropy"), (TD3, "q"), (SAC, "q entropy temperature")],
)
def test_the_usual_diagnostics_are_logged(engine, method, names):
    witness = Witness()
    engine(128, callbacks=[witness]).fit(small(method), task_for(method))
    assert {f"stats/{name}" for name in names.split()} <= witness.rows[-1].keys()


def test_updates_keep_their_ratio_and_td3_delays_its_actor_across_episodes(engine):
    algorithm = small(TD3, updates_per_frame=0.3, policy_delay=4, rollout_steps=3)
    trainer = engine(300)
    summary = trainer.fit(algorithm, Env(Counting, lengths=(2,), continuous=True))
    optimizers = torch.load(trainer.out / "checkpoints/last.ckpt", weights_only=True)["optimizer_states"]
    assert summary["updates"] == int((300 - 64) * 0.3) == 70
    assert [int(each["state"][0]["step"]) for each in optimizers] == [70, 17]


def test_warm_up_is_uniform_and_sac_then_starts_wide(engine):
    witness = Witness()
    engine(2000, num_envs=8, callbacks=[witness]).fit(TD3(warmup_frames=2000), "Pendulum-v1")
    actions = torch.cat([batch["action"].flatten() for batch in witness.rollouts])
    assert np.histogram(actions, 4, (-1, 1))[0] == pytest.approx(512, rel=0.15)
    policy = built(SAC(), "Pendulum-v1").policy
    assert policy.gaussian(torch.zeros(1, 1, 3)).log_std.exp().item() == pytest.approx(1, abs=0.2)


def test_normalisers_are_saved_and_frozen_in_evaluation_and_returns_stay_raw(engine):
    algorithm, witness, trainer = small(PPO), Witness(), engine(512)
    trainer.replace(callbacks=[witness]).fit(algorithm, Counting)
    assert {episode.total_reward for episode in witness.episodes} == {5}
    assert trainer.evaluate(algorithm, Counting)["return_mean"] == 5
    assert same_weights(algorithm.policy, policy := load_policy(trainer.out))
    seen = torch.cat([batch["observation"].flatten() for batch in witness.rollouts])
    assert policy.trunk.scaler.moments[0].mean.item() == pytest.approx(seen.mean().item(), abs=1e-5)


def test_any_rate_takes_a_schedule(engine):
    algorithm, witness = (
        small(TD3, exploration_noise=Linear(1.0, 0.2), lr=lambda progress: np.float64(1 - progress / 2) / 1e3),
        Witness(),
    )
    trainer = engine(160, log_every=80, callbacks=[witness])
    trainer.fit(algorithm, "Pendulum-v1")
    assert [row["schedule/exploration_noise"] for row in witness.rows] == pytest.approx([0.6, 0.2])
    assert load_policy(trainer.out).noise.item() == pytest.approx(0.2)
    checkpoint = torch.load(trainer.out / "checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(5e-4)


def test_a_loss_that_turns_nan_is_named_and_never_reaches_the_weights(engine):
    class Broken(A2C):
        def loss(self, batch):
            loss = super().loss(batch)
            loss.terms["extra"] = loss.outputs["value"] * (np.nan if self.clock.frames > 300 else 0)
            return loss

    algorithm = Broken()
    with pytest.raises(RunError, match="'extra' became NaN"):
        engine(1000).fit(algorithm, "CartPole-v1")
    assert all(parameter.isfinite().all() for parameter in algorithm.parameters())


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (PPO, {"gamma": 1.5}, "gamma must be a number from 0 to 1"),
        (PPO, {"lr": -1}, "lr must be a number of 0 or more"),
        (PPO, {"lr": "fast"}, "lr must be a number"),
        (PPO, {"clip": Linear(0.2, -1)}, "clip at progress 1"),
        (PPO, {"learning_rate": 1}, "PPO has no setting 'learning_rate'"),
        (PPO, {"core": "lsmt"}, "Did you mean 'lstm'"),
        (PPO, {"core": "gru", "sequence_length": 7}, "must divide rollout_steps"),
        (A2C, {"hidden": (64, 0)}, "entry of hidden"),
        (A2C, {"encoder": nn.Flatten()}, "not an instance"),
        (SAC, {"buffer_size": 10}, "at least batch_size"),
    ],
)
def test_nonsense_settings_are_refused(method, settings, message):
    with pytest.raises(UsageError, match=message):
        method(**settings)


@pytest.mark.parametrize("method", METHODS.values())
def test_every_setting_is_documented(method):
    manual = "\n".join(cls.__doc__ or "" for cls in method.__mro__ if cls.__module__.startswith("lightrl"))
    assert [name for name in inspect.signature(method).parameters if f"    {name} (" not in manual] == []


@pytest.mark.parametrize("method", [PPO, A2C, DQN, TD3])
@pytest.mark.parametrize(("returned", "named"), [(None, "nothing"), (torch.zeros(()), "a Tensor")])
def test_a_loss_that_returns_no_loss_is_told_so(method, returned, named, engine):
    class Forgetful(method):
        def loss(self, batch):
            super().loss(batch)
            return returned

    with pytest.raises(UsageError, match=f"returned {named}. Return a Loss"):
        engine(2000, compile=False).fit(Forgetful(), task_for(method))


def test_an_idle_units_momentum_never_decays_into_denormal_numbers():
    algorithm = small(DQN)
    batch, weight = replayed(algorithm, "CartPole-v1", 4), next(algorithm.policy.head.parameters())
    for update in range(1200):
        with fast_paths(True):
            algorithm.optimize(Loss({"once": weight.sum() * (update == 0)}), batch)
        momentum = algorithm.updater.optimizers(algorithm)[0].state[weight]["exp_avg"].max().item()
        assert momentum == 0 or momentum >= torch.finfo().tiny
        assert update > 500 or momentum == pytest.approx(0.1 * 0.9**update, rel=1e-3, abs=0)


@pytest.mark.parametrize(("prioritized", "extra"), [(False, set()), (True, {"importance_exponent"})])
def test_the_schedules_in_use_are_logged_however_the_settings_were_given(prioritized, extra):
    algorithm = DQN(prioritized=prioritized)
    assert set(algorithm.schedules()) == set(DQN(**algorithm.settings).schedules()) == {"lr", "epsilon", *extra}
