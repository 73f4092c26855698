"""A shipped policy's step is a pure function of its inputs, state, buffers and noise."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import Strict, built, small
from tasks import Largest, Linked, Mixed
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from lightrl import Linear
from lightrl.algorithms import C51, CEM, DQN, IMPALA, LESSON, PPO, PQN, QRDQN, SAC, TD3, MultiAgent, Rainbow
from lightrl.exploration import RND, EpsilonGreedy, EpsilonZ, VectorEpsilon
from lightrl.fast import switch
from lightrl.fast.networks import with_fast_paths
from lightrl.networks.architecture import CORES
from lightrl.policies import QPolicy, StepInput
from lightrl.policies.population import Population, evolved
from lightrl.runtime import noise

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop.*(gru|lstm|scatter|index|gather)")
ROWS = 12
VECTOR = Box(-2, 2, (3,))
CHOICE, FORCE = partial(Strict, VECTOR, Discrete(5)), partial(Strict, VECTOR, Box(-1, 1, (2,)))
MASKED = partial(Strict, Dict(cue=VECTOR, place=Discrete(3), action_mask=MultiBinary(5)), Discrete(5))
IMAGES = partial(Strict, Box(0, 255, (8, 8, 3), np.uint8), MultiDiscrete([2, 3]))
CASES = {
    "categorical": (PPO, MASKED, {}),
    "gaussian": (PPO, FORCE, {"squash_mean": True}),
    "hybrid": (PPO, Mixed, {"core": "gru", "exploration": "correlated_noise"}),
    "images": (PPO, IMAGES, {"core": "lstm", "frame_stack": 3, "time_aware": True}),
    "set": (PPO, Largest, {}),
    "graph": (PPO, Linked, {"max_elements": 12, "max_edges": 100}),
    "simba": (SAC, FORCE, {"encoder": "simba"}),
    "recording": (IMPALA, FORCE, {}),
    "deterministic": (TD3, FORCE, {"frame_stack": 2}),
    "correlated": (TD3, FORCE, {"exploration": "correlated_noise"}),
    "discrete-sac": (SAC, MASKED, {}),
    "epsilon": (DQN, MASKED, {"dueling": True}),
    "own-schedule": (DQN, CHOICE, {"exploration": EpsilonGreedy(lambda progress: 0.9 if progress < 0.05 else 0.3)}),
    "vector-epsilon": (PQN, MASKED, {"exploration": VectorEpsilon(Linear(1, 0.1, until=0.2))}),
    "epsilon-z": (QRDQN, MASKED, {"exploration": EpsilonZ(exponent=1.2)}),
    "rnd": (C51, CHOICE, {"exploration": RND(acting=EpsilonZ(0.3))}),
    "noisy": (Rainbow, MASKED, {}),
    "lesson": (LESSON, MASKED, {"core": "lstm"}),
    **{core: (PPO, CHOICE, {"core": core}) for core in CORES},
    "torch-cell": (PPO, FORCE, {"core": nn.RNNCell, "core_inputs": "action"}),
    "no-feedback": (PPO, FORCE, {"core": "gru", "core_inputs": ()}),
}


def inputs_for(policy):
    spaces = policy.spaces
    observation = spaces.observations.batch([spaces.observation.sample() for _ in range(ROWS)], ROWS, listed=True)
    inputs = {"observation": tree_map(torch.from_numpy, observation), "is_init": torch.rand(ROWS) < 0.3}
    if spaces.masked:
        parts = [torch.rand(ROWS, count) for count in spaces.actions.choices]
        inputs["mask"] = torch.cat([(part < 0.5) | (part == part.amax(1, keepdim=True)) for part in parts], 1)
    return inputs | {"reward": torch.randn(ROWS)}


def set_buffers(policy, time):
    if hasattr(policy, "warming_up"):
        policy.warming_up.fill_(time == 3)
    if hasattr(policy, "noise"):
        policy.noise.fill_(0.1 * time)
    if isinstance(policy, QPolicy):
        policy.progress.fill_(0.03 * time)


@torch.no_grad()
def check(policy, explore):
    def step(inputs, state, draws):
        with noise.given(draws):
            return policy.step(StepInput(**inputs), state, explore)

    policy.spaces.observation.seed(0)
    inputs, state = inputs_for(policy) | {"is_init": torch.zeros(ROWS, dtype=torch.bool)}, policy.initial_state(ROWS)
    listed, calls, results = noise.draws_of(lambda: policy.step(StepInput(**inputs), state, explore)), [], []
    assert bool(listed) == explore
    graph = make_fx(step)(inputs, state, [each.sample() for each in listed])
    for time in range(7):
        set_buffers(policy, time)
        calls.append((inputs_for(policy), state, [each.sample() for each in listed]))
        with policy.acting():
            results.append(step(*calls[-1]))
            assert_close(graph(*calls[-1]), results[-1])
        state = results[-1][2]
    assert not torch.equal(results[0][0], results[-1][0])

    def stacked(trees):
        return tree_map(lambda *leaves: torch.stack(leaves), *trees)

    assert_close(torch.vmap(step)(*stacked(calls)), stacked([step(*each) for each in calls]), atol=1e-4, rtol=1e-4)


def policy_of(name):
    method, env, settings = CASES[name]
    policy = built(small(method, **settings), env).policy
    if method is IMPALA:
        policy.recorded = ("behaviour", "state_value", "features")
    for parameter in policy.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    return policy.eval()


@pytest.mark.parametrize("name", CASES)
def test_an_exploring_step_is_traced_and_mapped(name):
    check(policy_of(name), True)


@pytest.mark.parametrize("name", ["hybrid", "correlated", "simba", "noisy", "lesson", "episodic"])
def test_a_greedy_step_is_traced_and_mapped_with_fast_paths_on(name):
    policy = policy_of(name)
    with switch.fast_paths(True), with_fast_paths(policy):
        check(policy, False)


@pytest.mark.parametrize(("core", "env"), [(None, Largest), ("gru", FORCE), ("lstm", MASKED), ("transformer", FORCE)])
def test_a_population_is_traced_and_mapped(core, env):
    policy = built(CEM(hidden=(8,), core=core, core_size=8), env).policy
    population = Population(policy, 4, torch.device("cpu"))
    population.load(0.3 * torch.randn(4, sum(each.numel() for each in evolved(policy).values())))
    check(population.policy, False)


@pytest.mark.parametrize("method", [PPO, DQN])
def test_a_teams_members_are_traced_and_mapped(engine, method):
    pytest.importorskip("pettingzoo")
    from games import Relay

    algorithm = type("Team", (MultiAgent, method), {})(hidden=(8,), core="gru", core_size=4, rollout_steps=16)
    engine(16, num_envs=1).fit(algorithm, Relay)
    for member in algorithm.policy.groups.values():
        check(member, True)


@pytest.mark.parametrize(
    "name", ["hybrid", "correlated", "own-schedule", "vector-epsilon", "epsilon-z", "noisy", "lesson"]
)
def test_listed_draws_give_what_plain_steps_do_and_listing_uses_none(name):
    """A plain step on the CPU explores on arrays, and one with given noise on tensors."""
    policy = policy_of(name)
    state = policy.initial_state(ROWS)
    for time in range(12):
        set_buffers(policy, time)
        step = partial(policy.step, StepInput(**inputs_for(policy)), state, True)
        noise.seed(time)
        action, extras, state = step()
        noise.seed(time)
        with policy.acting(), noise.given([each.sample() for each in noise.draws_of(step)]):
            found = step()
        if isinstance(policy, QPolicy):
            found[2]["exploration"]["total"] = ROWS  # which beside arrays is a number
        assert_close(found, (action, extras, state), atol=0, rtol=0)


def test_noise_that_does_not_fit_is_refused():
    (draw,) = noise.draws_of(lambda: noise.normal_like(torch.empty(2)))
    assert draw.sample(5, 3).shape == (5, 3, 2)
    for draws, message in ([], "lacks draw 0"), ([draw.sample(1)], r"of \(2,\)"), ([draw.sample()] * 2, "1 of the 2"):
        with pytest.raises(ValueError, match=message), noise.given(draws):
            noise.normal_like(torch.empty(2))
    assert noise.normal_like(torch.empty(4)).shape == (4,)
