"""`info_keys`, `run.envs`, wrappers, `eval_env`, and the adaptive rate."""

import json
import multiprocessing

import gymnasium as gym
import pytest
import torch
from helpers import StopAt, Witness, collector_for, same_weights, small
from tasks import Windy

from lightrl import Callback, Env, RunError, UsageError
from lightrl.algorithms import A2C, A3C, CEM, DQN, IMPALA, PPO
from lightrl.cli import main


def vector(mode, kind=gym.vector.SyncVectorEnv):
    return lambda num_envs: kind([Windy] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize("env", [Windy, *map(vector, gym.vector.AutoresetMode)])
def test_info_is_that_of_the_step_and_zero_where_missing(env):
    collector = collector_for(small(A2C), env, 2, 9, info_keys=("cost", "levels.both"))
    info = collector.rollout()["next", "info"]
    assert info["cost"].tolist() == [[0, 0, 3, 0, 0, 6, 0, 0, 3]] * 2 and info["levels.both"].shape == (2, 9, 2)
    assert collector.episodes[0].metrics["success"] == 1


def test_info_reaches_samples_through_workers(engine):
    class Costly(DQN):
        summed_keys = [("info", "cost")]

        def loss(self, batch):
            costs.update(batch["next", "info", "cost"].flatten().tolist())
            return super().loss(batch)

    costs, algorithm = set(), Costly(info_keys="cost", gamma=0.5, n_step=2, warmup_frames=32)
    engine(128, workers=2, num_envs=2).fit(algorithm, Env(Windy, continuous=False))
    assert costs == {0, 1.5, 3, 6}


def test_a_key_that_never_comes_or_is_no_number_is_reported(engine):
    with pytest.warns(UserWarning, match="info_keys names 'cots'"):
        engine(64).fit(small(A2C, info_keys="cots"), Windy)
    with pytest.raises(UsageError, match=r"info\['name'\] must be a number"):
        engine(64).fit(small(A2C, info_keys="name"), Windy)


class Raising(Callback):
    """Raises the level once, and then looks."""

    def __init__(self, kill=False):
        self.seen, self.kill = [], kill

    def on_start(self, run):
        if not run.clock.frames:
            run.envs.set_attr("level", 1)

    def on_rollout(self, run, batch):
        self.seen.append(run.envs.get_attr("level"))
        if self.seen == [[1] * 4]:
            assert run.envs.get_attr("first_level") == run.envs.call("set_level", 2) == [1] * 4
            for child in multiprocessing.active_children()[: self.kill]:
                child.kill()


@pytest.mark.parametrize(
    ("method", "env", "settings"),
    [
        (A2C, Env(Windy).wrap(gym.wrappers.RecordEpisodeStatistics), {}),
        (A2C, vector("SameStep", gym.vector.AsyncVectorEnv), {}),
        (A2C, Windy, {"workers": 2}),
        (IMPALA, vector("NextStep"), {}),
        (A3C, Windy, {}),
        pytest.param(A2C, Windy, {"workers": 2, "backend": "ray"}, marks=pytest.mark.ray),
    ],
)
def test_what_is_set_reaches_training_alone_and_outlasts_a_lost_worker_and_a_resume(engine, method, env, settings):
    first, second = Raising(kill=settings == {"workers": 2}), Raising()
    trainer = engine(256, num_envs=4, eval_every=256, eval_episodes=2, **settings)
    summary = trainer.replace(callbacks=[first]).fit(small(method), env)
    assert summary["evaluation"]["level"] == 0 and first.seen[1:] == [[2] * 4] * (len(first.seen) - 1) != []
    trainer.replace(frames=512, workers=0, backend="local", callbacks=[second]).fit(small(method), env, resume="auto")
    assert second.seen[0] == [2] * 4


def test_evolution_is_reached_too(engine):
    class Setting(Witness):
        def on_start(self, run):
            run.envs.set_attr("level", 3)
            assert run.envs.get_attr("level") == [3] * 4

    engine(48, callbacks=[witness := Setting()]).fit(CEM(population=4), Windy)
    assert {each.metrics["level"] for each in witness.episodes} == {3}


def test_cartpole_goes_on_as_it_was_when_it_is_looked_at(engine):
    class Looking(Callback):
        def on_rollout(self, run, batch):
            assert run.envs.get_attr("gravity") == [9.8] * 4

    one, other, env = small(A2C), small(A2C), Env("CartPole-v1", max_episode_steps=12)
    engine(128, num_envs=4).fit(one, env)
    engine(128, num_envs=4, callbacks=[Looking()]).fit(other, env)
    assert same_weights(one, other)


def test_a_mistake_is_the_callers_to_hear_of_and_costs_no_worker(engine):
    class Erring(Callback):
        def on_rollout(self, run, batch):
            with pytest.raises(UsageError, match=r"no attribute 'levl'. Did you mean 'level'"):
                run.envs.set_attr("levl", 1)
            with pytest.raises(RunError, match="set_level raised TypeError"):
                run.envs.call("set_level")

    assert (
        engine(32, workers=1, num_envs=2, max_restarts=0, callbacks=[Erring()]).fit(small(A2C), Windy)["frames"] == 32
    )


def test_eval_env_is_what_is_scored_and_a_resume_keeps_it(engine):
    trainer = engine(256, eval_every=128, eval_episodes=2, num_envs=2)
    trainer.replace(eval_env=Env("Pendulum-v1", max_episode_steps=7), callbacks=[StopAt(128)]).fit(
        small(A2C), "Pendulum-v1"
    )
    assert trainer.fit(small(A2C), "Pendulum-v1", resume="auto")["evaluation"]["length_mean"] == 7
    longer = trainer.replace(frames=384, eval_env="Pendulum-v1").fit(small(A2C), "Pendulum-v1", resume="auto")
    assert longer["best_frames"] == 384 and longer["best_return"] < -200
    with pytest.raises(UsageError, match="other spaces than those of eval_env, CartPole-v1"):
        engine(64, eval_env="CartPole-v1").fit(small(A2C), "Pendulum-v1")


def test_wrappers_and_changes_on_the_command_line(tmp_path, capsys):
    def evaluation(*words):
        capsys.readouterr()
        assert main(["eval", run, "--json", "--episodes=2", *words]) == 0
        return json.loads(capsys.readouterr().out)

    run, limit = str(tmp_path / "run"), "--wrapper=gymnasium.wrappers:TimeLimit(max_episode_steps=9)"
    words = ["--algo=a2c", "--env=Pendulum-v1", "--eval-env=Pendulum-v1", "--frames=256", f"--out={run}", limit]
    assert (
        main(["fit", *words, "--wrapper=gymnasium.wrappers:TimeAwareObservation", "--set=engine.eval_episodes=1"]) == 0
    )
    assert main(["fit", f"--resume={run}", "--frames=512"]) == 0 and "afresh" not in capsys.readouterr().out
    assert evaluation()["length_mean"] == 9 and evaluation(limit.replace("9", "4"))["length_mean"] == 4
    assert evaluation("--set=env.g=1")["return_mean"] != evaluation()["return_mean"]
    assert main(["eval", run, "--set=env.gg=1"]) == main(["eval", run, "--wrapper=gymnasium.wrappers:TimeLimit"]) == 2


@pytest.mark.parametrize(("lr", "factor"), [(1e-2, 1 / 1.5), (2e-5, 1.5)])
def test_the_rate_adapts_to_the_analytic_kl(lr, factor):
    algorithm = PPO(center_values=False, desired_kl=0.01, lr=lr, epochs=1, batch_size=64, normalize_rewards=False)
    batch = collector_for(algorithm, "Pendulum-v1", 2, 32).rollout()
    algorithm.learn(batch)
    assert algorithm.lr_scale == 1  # the first minibatch has not moved
    algorithm.policy.log_std.data += 0.2 if factor < 1 else 0.02
    (adam,), bias = algorithm.updater.optimizers(algorithm), algorithm.critic[-1].bias
    adam.state.clear()
    before = bias.item()
    algorithm._gradient_step(batch)
    assert abs(bias.item() - before) == pytest.approx(lr * factor, rel=1e-2)  # Adam's first step is its rate
    assert torch.isclose(algorithm.lr_scale, torch.tensor(factor)) and adam.param_groups[0]["lr"] == lr
