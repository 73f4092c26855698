"""The Ray backend. Tests marked `ray` start it, and run only under .ci/with-local-ray."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from helpers import Counting, StopAt, Witness, checkpoint_of, same_weights, small

from lightrl import Callback, Engine, Env, Recipe, UsageError
from lightrl.algorithms import A3C, CMAES, IMPALA, PPO
from lightrl.experiments import sweep

ray = pytest.importorskip("ray")


def test_a_private_ray_is_told_to_stay_on_loopback_and_ask_nobody(monkeypatch, tmp_path):
    from lightrl.distributed.ray_transport import start_private_ray

    def init(**arguments):
        bootstrap = Path("~/ray_bootstrap_config.yaml").expanduser().read_text()
        seen.update(os.environ, **arguments, bootstrap=bootstrap, open=ray._private.ray_constants.ENABLE_RAY_CLUSTER)

    seen, before = {}, dict(os.environ)
    monkeypatch.setattr(ray, "init", init)
    start_private_ray(tmp_path, 2)
    assert seen["RAY_USAGE_STATS_ENABLED"] == seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0" and not seen["open"]
    assert (seen["address"], seen["_node_ip_address"], seen["include_dashboard"]) == ("local", "127.0.0.1", False)
    assert "local" in seen["bootstrap"] and os.environ == before


def test_without_ray_the_install_command_is_given(engine, monkeypatch):
    monkeypatch.setattr("lightrl.config.checks.find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install ray"):
        engine(10, backend="ray").fit(PPO(), "CartPole-v1")


@pytest.mark.ray
def test_its_own_ray_listens_on_loopback_replaces_a_lost_actor_and_is_gone_afterwards(engine):
    class Killer(Callback):
        def on_rollout(self, run, batch):
            if run.clock.frames == 1024:
                family.extend(psutil.Process().children(recursive=True))
                sockets = [each for process in family for each in process.net_connections() if each.status == "LISTEN"]
                addresses.update(each.laddr.ip for each in sockets)
                actors = [each for each in family if "ActorCollector" in " ".join(each.cmdline())]
                os.kill(actors[0].pid, signal.SIGKILL)

    family, addresses, witness = [], set(), Witness()
    trainer = engine(2048, backend="ray", workers=1, num_envs=8, callbacks=[Killer(), witness])
    assert trainer.fit(IMPALA(), "CartPole-v1")["frames"] == 2048
    assert witness.rows[-1]["workers/restarts"] == 1 and witness.rows[-1]["stats/policy_lag"] > 0
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    rays = [each for each in psutil.wait_procs(family, timeout=10)[1] if each.status() != "zombie"]
    assert not ray.is_initialized() and not [each for each in rays if "multiprocessing" not in " ".join(each.cmdline())]
    assert engine(128, backend="ray", workers=1, num_envs=8).fit(IMPALA(), "CartPole-v1")["frames"] == 128  # a second


@pytest.fixture(scope="module")
def address():
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 4, "include_dashboard": False})
    yield cluster.address
    cluster.shutdown()


@pytest.mark.ray
def test_on_a_joined_cluster_a_stopped_and_resumed_run_equals_one_on_local_workers(engine, address):
    def fit(trainer, **how):
        trainer.fit(small(PPO, core="lstm"), Env("CartPole-v1"), **how)
        return checkpoint_of(trainer.out)["state_dict"]

    on_ray = engine(256, workers=2, num_envs=3, backend="ray", ray_address=address)
    fit(on_ray.replace(callbacks=[StopAt(100)]))
    assert same_weights(fit(on_ray, resume=on_ray.out), fit(engine(256, workers=2, num_envs=3)))


@pytest.mark.ray
def test_a_population_scores_there_as_it_does_here(engine, address):
    runs = CMAES(), CMAES()
    engine(1000, workers=1, backend="ray", ray_address=address).fit(runs[0], "CartPole-v1")
    engine(1000).fit(runs[1], "CartPole-v1")
    assert same_weights(*runs)


@pytest.mark.ray
def test_a_sweep_runs_there_as_tasks(address, tmp_path):
    recipe = Recipe(CMAES(), "CartPole-v1", Engine(frames=500, eval_episodes=1))
    (run,) = sweep(recipe, out=tmp_path, seeds=1, backend="ray", ray_address=address)
    assert run["status"] == "finished" and run["score"] > 0


@pytest.mark.ray
def test_a3c_runs_there_and_says_what_it_becomes(engine, address, capsys):
    trainer = engine(320, workers=1, num_envs=2, backend="ray", ray_address=address, console=True)
    assert trainer.fit(A3C(), Counting)["updates"] == 10
    assert "asynchronous A2C" in capsys.readouterr().out
