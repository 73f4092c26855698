import json

import cmaes
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers import Counting, Strict, Witness, built, checkpoint_of, same_weights
from torch import nn
from torch.testing import assert_close

from lightrl import Env, RunError, UsageError, load_policy
from lightrl.algorithms import CEM, CMAES, OpenAIES
from lightrl.cli import main
from lightrl.collect.scoring import EpisodeScorer, Generation
from lightrl.envs.probes import MatchCue, RememberCue
from lightrl.functional.statistics import centered_ranks
from lightrl.networks.architecture import CORES
from lightrl.policies.population import evolved

EACH = pytest.mark.parametrize("method", [CMAES, CEM, OpenAIES])


def bowl(x, centre=1.0):
    return np.square(x - centre).sum()


@pytest.mark.parametrize(("diagonal", "kind"), [(False, cmaes.CMA), (True, cmaes.SepCMA)])
def test_cmaes_takes_exactly_the_steps_of_its_library(engine, diagonal, kind):
    algorithm = CMAES(start=np.zeros(4), diagonal=diagonal, target_cost=1e-8)
    frames = engine(10_000, seed=3).fit(algorithm, bowl)["frames"]
    search, costs = kind(np.zeros(4), 0.5, seed=3), [1.0]
    while min(costs) > 1e-8:
        points = [search.ask() for _ in range(8)]
        search.tell(list(zip(points, costs := [bowl(x) for x in points], strict=True)))
    assert frames == 8 * search.generation and algorithm.mean.tolist() == search.mean.tolist()
    assert algorithm.best_cost == min(costs) == bowl(algorithm.best.numpy())


def test_large_policies_get_the_diagonal_form(engine):
    algorithm = CMAES(hidden=(64,))
    engine(1).fit(algorithm, "CartPole-v1")
    assert isinstance(algorithm.search, cmaes.SepCMA)


def test_cem_refits_to_the_cheapest_fifth():
    algorithm, rng = CEM(population=64, start=[0, 0]), np.random.default_rng(0)
    algorithm.ensure_built(algorithm.problem.infer_spaces(None)[0])
    candidates, costs = rng.normal(size=(64, 2)), rng.normal(size=64)
    elites = np.array([x for _, x in sorted(zip(costs, candidates.tolist(), strict=True))[:12]])
    np.testing.assert_allclose([algorithm.tell(candidates, costs), algorithm.variance], [elites.mean(0), elites.var(0)])


def test_openai_es_estimates_the_gradient_from_shared_ranks():
    assert centered_ranks(torch.tensor([3.0, 1, 2])).tolist() == [0.5, -0.5, 0]
    assert centered_ranks(torch.tensor([7.0, 7, 1])).tolist() == [0.25, 0.25, -0.5]
    noise, slope = np.random.default_rng(0).normal(size=(20_000, 2)), np.array([0.6, -0.8])
    assert OpenAIES(rank_shaping=False).gradient(noise, 0.5, noise @ slope) == pytest.approx(slope / 0.5, abs=0.04)
    few, shaped = noise[:3], np.array([0.5, -0.5, 0]) / np.std([0.5, -0.5, 0])
    assert OpenAIES().gradient(few, 0.5, np.array([3.0, 1, 2])) == pytest.approx(shaped @ few / 1.5)
    assert not OpenAIES().gradient(few, 0.5, np.ones(3)).any()


class Mixer(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 5), nn.LayerNorm(5))


PICTURES = Env(lambda: Strict(Dict(a=Box(0, 255, (8, 8), np.uint8), b=Discrete(3)), Box(-1, 1, (2,))))
SWING = Env("Pendulum-v1", max_episode_steps=6)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Env("CartPole-v1"), {}),
        (PICTURES, {}),
        (SWING, {"encoder": Mixer}),
        *((SWING, {"core": core}) for core in CORES),
    ],
)
def test_a_batched_population_scores_as_its_candidates_do_one_by_one(env, settings):
    algorithm = built(CEM(**settings), env)
    policy, single, expected = algorithm.policy, env.make_one(), []
    candidates = algorithm.mean.numpy() + 0.05 * np.random.default_rng(0).normal(size=(3, len(algorithm.mean)))
    order = Generation(candidates, 7, {key: each.numpy() for key, each in policy.trunk.scaler.state_dict().items()})
    scores, episodes = EpisodeScorer(policy, env, range(3), 2, 1000, torch.device("cpu"), True, None).work(order)
    for candidate in torch.tensor(candidates).float():
        nn.utils.vector_to_parameters(candidate, evolved(policy).values())
        for seed in (7, 8):
            policy._state, total, reward, done = None, 0.0, 0.0, False  # with no memory of other episodes
            observation, _ = single.reset(seed=seed)
            while not done:
                observation, reward, *ends, _ = single.step(policy.act(observation, reward))
                total, done = total + reward, any(ends)
            expected.append(total)
    assert [episode.total_reward for episode in episodes] == pytest.approx(expected, abs=1e-3)
    assert_close(scores["cost"], -torch.tensor(expected).double().view(3, 2).mean(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (CMAES(population=5, core="lstm", episodes=2), SWING),
        (OpenAIES(population=6, rank_shaping=False), SWING),
        (CEM(population=5), "lightrl/Harlow1D-v0"),
        (CEM(population=5, start=[0, 0]), bowl),
    ],
)
def test_the_result_does_not_depend_on_the_number_of_workers(engine, algorithm, env):
    runs = [algorithm.replace() for _ in range(2)]
    for each, workers in zip(runs, (0, 3), strict=True):
        engine(3000 if isinstance(env, str) else 200, workers=workers).fit(each, env)
    assert runs[0].clock.updates > 1 and same_weights(*runs)


@EACH
@pytest.mark.parametrize(("probe", "core", "frames"), [(MatchCue, None, 3000), (RememberCue, "gru", 40_000)])
def test_each_passes_the_probes_and_saves_its_mean(engine, method, probe, core, frames):
    algorithm = method(core=core, core_size=3, hidden=(3,), core_inputs=(), population=24, episodes=8)
    trainer = engine(frames)
    trainer.fit(algorithm, probe)
    assert trainer.evaluate(algorithm, probe, episodes=50)["return_mean"] > 0.9
    saved = nn.utils.parameters_to_vector(evolved(load_policy(trainer.out)).values())
    assert torch.equal(saved, algorithm.mean.float())


def test_observation_moments_are_those_of_the_steps_played(engine):
    algorithm = CEM(population=2, episodes=2)
    assert engine(1).fit(algorithm, Env(Counting, lengths=(2, 4)))["frames"] == 12
    moments, seen = algorithm.policy.trunk.scaler.moments[0], np.array([0, 1, 0, 1, 2, 3])
    assert (moments.mean.item(), moments.var.item()) == pytest.approx((seen.mean(), seen.var()))


def test_an_endless_episode_is_cut(engine):
    assert engine(1).fit(CEM(population=2, max_episode_steps=9), Env(Counting, lengths=(10**9,)))["frames"] == 18


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        (CMAES, {"population": 6, "sigma": 0.1, "diagonal": True, "start": [1, 0], "target_cost": 9}),
        (CEM, {"sigma": 0.1, "elite_share": 0.5, "extra_variance": 0.5}),
        (OpenAIES, {"lr": 0.5, "sigma": 1.0, "mirrored": False, "rank_shaping": False}),
    ],
)
def test_every_setting_changes_the_search(engine, method, changes):
    def mean(**settings):
        engine(96).fit(algorithm := method(**{"start": [0, 0], "population": 8} | settings), bowl)
        return algorithm.mean

    before = mean()
    assert [name for name, value in changes.items() if torch.equal(mean(**{name: value}), before)] == []


@EACH
@pytest.mark.parametrize("poison", [np.nan, -np.inf])
def test_a_nan_fitness_is_reported_and_never_the_best(engine, method, poison, capsys):
    algorithm, witness = method(start=[0.0, 0.0], population=16), Witness()
    trainer = engine(480, console=True, callbacks=[witness])
    trainer.fit(algorithm, lambda x: poison if x[0] < -0.1 else bowl(x))
    assert algorithm.best[0] > 0 and 0 <= algorithm.best_cost < 0.1 and witness.rows[-1]["stats/nan_fitness"] > 0
    assert capsys.readouterr().out.count("NaN or infinite fitness") == 1
    with pytest.raises(RunError, match="Every candidate"):
        engine(480).fit(algorithm.replace(), lambda x: poison)


def test_a_function_in_a_file_from_fit_to_eval(tmp_path, capsys):
    (tmp_path / "f.py").write_text("def cost(x, centre):\n    return ((x - centre) ** 2).sum()\n")
    run, words = str(tmp_path / "run"), ["--set", "algorithm.start=0,0", "env.centre=3"]
    assert main(["fit", "--algo", "cmaes", "--env", f"{tmp_path}/f.py:cost", "--out", run, *words]) == 0
    assert checkpoint_of(run)["state_dict"]["mean"].tolist() == pytest.approx([3, 3])
    assert main(["eval", run]) == 2 and "--trust" in capsys.readouterr().err
    assert main(["eval", run, "--trust", "--json"]) == 0 and json.loads(capsys.readouterr().out)["cost"] < 1e-10
    with pytest.raises(UsageError, match="has no policy"):
        load_policy(run)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        (CEM(), "CartPole-v1", {"num_envs": 5}, "Leave num_envs out"),
        (CEM(population=2), "CartPole-v1", {"workers": 3}, "no work for 3"),
        (CEM(), "CartPole-v1", {"learners": 2}, "no gradient steps"),
        (CEM(start=[0]), "CartPole-v1", {}, "must be a function"),
        (CEM(start=[0, 0]), lambda x: x, {}, "must return one number"),
        (CMAES(hidden=(2000, 2000), diagonal=False), "CartPole-v1", {}, "Set diagonal=True"),
    ],
)
def test_mistakes_are_refused(engine, algorithm, env, settings, message):
    with pytest.raises(UsageError, match=message):
        engine(10, **settings).fit(algorithm.replace(), env)
