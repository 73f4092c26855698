"""Dict and Tuple actions, Sequence and Graph observations, and keys that only critics see."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence, Tuple
from helpers import StopAt, Strict, Witness, built, checkpoint_of, collector_for, same_weights, small
from hypothesis import given
from hypothesis import strategies as st
from tasks import Largest, Linked, Mixed, Windy
from torch.utils._pytree import tree_leaves, tree_map

from lightrl import Env, UsageError, load_policy
from lightrl.algorithms import A2C, CEM, DQN, IMPALA, PPO, SAC, TD3
from lightrl.envs.actions import ActionCodec
from lightrl.envs.checker import check
from lightrl.envs.spaces import Spaces
from lightrl.experiments import export
from lightrl.networks import Architecture, PolicyInput, Trunk
from lightrl.policies.base import on_device

LEAVES = st.sampled_from([Discrete(3, start=-1), MultiDiscrete([[2, 3]]), Box(-2, 5, (2,)), Box(0, 9, (), int)])
NESTED = st.recursive(
    LEAVES,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from("abc"), parts, min_size=1).map(Dict)
    ),
    max_leaves=5,
)


@given(NESTED)
def test_the_space_contains_every_action(space):
    codec = ActionCodec(Tuple([space]))
    actions = np.float32(codec.random(3, None, np.random.default_rng(0)))
    actions[:, len(codec.choices) :] *= 2
    on_arrays, on_tensors = codec.to_env(actions), codec.on_tensors("cpu")(torch.from_numpy(actions))
    rows = gym.vector.utils.iterate(gym.vector.utils.batch_space(codec.space, 3), tree_map(np.asarray, on_tensors))
    for one, other in zip(on_arrays, rows, strict=True):
        assert codec.space.contains(one)
        assert np.allclose(*(gym.spaces.flatten(codec.space, each) for each in (one, other)), atol=1e-5)


def test_a_mixed_distribution_is_torchs():
    policy, logits = built(PPO(), Mixed).policy, torch.randn(5, 8)
    ours = policy.distribution(logits, None)
    action, parts = (
        ours.sample(),
        [torch.distributions.Categorical(logits=each) for each in logits[:, :7].split([3, 2, 2], 1)],
    )
    parts.append(torch.distributions.Normal(logits[:, 7], policy.log_std.exp()))
    torch.testing.assert_close(
        ours.log_prob(action), sum(part.log_prob(a) for part, a in zip(parts, action.T, strict=True))
    )
    torch.testing.assert_close(ours.entropy(), sum(part.entropy() for part in parts))


@pytest.mark.parametrize(
    ("algorithm", "env", "frames"), [(PPO(), Mixed, 20_000), (PPO(), Largest, 6000), (DQN(), Linked, 3000)]
)
def test_it_is_learned_in_every_part_with_default_settings(engine, algorithm, env, frames):
    engine(frames).fit(algorithm, env)
    results = engine(1).evaluate(algorithm, env, episodes=200)
    assert min(results[name] for name in results.keys() & {"tool", "reach", "grip", "right"}) > 0.8, results


FEW, HIDDEN = {"updates_per_frame": 0.05}, {"privileged_keys": "state"}


@pytest.mark.parametrize(
    ("make", "env"),
    [
        (lambda: small(PPO, core="lstm", desired_kl=0.01), Env(Mixed)),
        (lambda: small(IMPALA, trust_region=1.0), Env(lambda num_envs: gym.vector.SyncVectorEnv([Mixed] * num_envs))),
        (lambda: CEM(population=4, core="gru"), Env(Mixed)),
        (lambda: CEM(population=4, max_edges=8, max_elements=8), Env(Linked)),
        (lambda: small(A2C, frame_stack=2), Env(lambda num_envs: gym.vector.SyncVectorEnv([Largest] * num_envs))),
        (lambda: small(SAC, core="gru", normalize_observations=True, **FEW), Env(Linked, continuous=True)),
        (lambda: small(TD3, core="lstm", frame_stack=2, info_keys="cost", **HIDDEN, **FEW), Env(Windy)),
        (lambda: small(IMPALA, info_keys="cost", **HIDDEN), Env(Windy)),
    ],
)
def test_it_resumes_exactly_and_exports(engine, tmp_path, make, env):
    whole, stopped = (engine(128, workers=0, num_envs=4) for _ in range(2))
    whole.fit(make(), env)
    stopped.replace(callbacks=[StopAt(64)]).fit(make(), env)
    stopped.fit(make(), env, resume="auto")
    assert same_weights(*(checkpoint_of(each.out)["state_dict"] for each in (whole, stopped)))

    policy, envs = load_policy(whole.out), env.make(1)
    signature, first = export(policy, tmp_path / "policy.pt2"), envs.read_like(policy.spaces).reset(0)
    given = {f"observation.{name}": leaf for name, leaf in first.values.items()} | {"action_mask": first.mask}
    inputs = [
        given.get(name, np.full(shape, name == "episode_start", dtype))
        for name, (shape, dtype) in signature["inputs"].items()
    ]
    outputs = torch.export.load(tmp_path / "policy.pt2").module()(*map(torch.tensor, inputs))
    actions = [
        each
        for name, each in zip(signature["outputs"], outputs if isinstance(outputs, tuple) else [outputs], strict=True)
        if name != "next_state"
    ]
    action = policy.act(envs.layers()[-1].reset(seed=0)[0])
    assert np.allclose(np.hstack([each[0].detach() for each in actions]), np.hstack(tree_leaves(action)), atol=1e-5)
    assert not any("wind" in name for name in signature["inputs"])


@pytest.mark.parametrize("stack", [False, True])
def test_the_encoder_ignores_order_and_padding(stack):
    space = Dict(things=Sequence(Box(-9, 9, (2,)), stack=stack), graph=Graph(Box(-9, 9, (2,)), None))
    things, order, links = np.random.randn(5, 2), np.array([3, 0, 4, 1, 2]), np.array([[0, 1], [1, 2], [4, 1]])
    one = {"things": things, "graph": GraphInstance(things, None, links)}
    other = {"things": things[order], "graph": GraphInstance(things[order], None, order.argsort()[links[::-1]])}
    empty = {"things": things[:0], "graph": GraphInstance(things[:1], None, None)}
    longer = {"things": np.ones((9, 2)), "graph": GraphInstance(np.ones((9, 2)), None, np.ones((7, 2), int))}
    spaces = Spaces(space, Discrete(2))
    trunk = Trunk(spaces, Architecture(normalize_observations=True))

    def features(*observations):
        leaves = on_device(spaces.observations.batch(observations, len(observations), listed=True), "cpu")
        return trunk.unroll(PolicyInput(leaves).map(lambda leaf: leaf[:, None]), torch.empty(0))

    torch.testing.assert_close(features(one)[0], features(other, longer, empty)[0])
    torch.testing.assert_close(features(empty)[0], features(longer, empty)[1])
    assert not torch.allclose(features(one), features(one | {"graph": GraphInstance(things, None, links[:2])}))


def test_too_large_a_set_is_refused_and_the_run_goes_on_with_a_higher_limit(engine):
    trainer = engine(256, num_envs=2)
    with pytest.raises(UsageError, match=r"has \d elements, and max_elements is 3. Raise"):
        engine(256).fit(small(DQN, max_elements=3), Largest)
    trainer.replace(callbacks=[StopAt(128)]).fit(small(DQN, max_elements=6, **FEW), Largest)
    assert trainer.fit(small(DQN, max_elements=9, **FEW), Largest, resume="auto")["status"] == "finished"


@pytest.mark.parametrize("env", [Mixed, Largest, Linked])
def test_check_understands_them(env, monkeypatch):
    monkeypatch.setattr("lightrl.envs.checker.ENOUGH_STEPS", 50)
    report = check(Env(env))
    assert not report.problems and set(report.lengths) == {1}
    assert all("Gymnasium's checker" in each for each in report.notices)


@pytest.mark.parametrize("core", [None, "lstm", "gru", "rgu", "stacked", "episodic"])
@pytest.mark.parametrize("method", [PPO, SAC])
def test_a_privileged_key_reaches_the_critic_and_never_an_action(method, core):
    algorithm = small(method, core=core, **HIDDEN)
    batch = collector_for(algorithm, Windy, 2, 8).rollout()
    wind = batch["observation", "state.wind"][..., 0]
    torch.testing.assert_close(batch["next", "reward"], wind + 0.1 * batch["action"][..., 0].clamp(-1, 1))
    assert torch.equal(batch["next", "observation", "state.wind"][:, :5, 0], wind[:, 1:6])

    def outputs():
        own = algorithm.policy.trunk.unroll(PolicyInput.of(batch), torch.zeros(2, algorithm.policy.state_size))
        features = algorithm.with_privileged(own, batch)
        value = algorithm.critic(features) if method is PPO else algorithm.critics(features, batch["action"])
        return algorithm.policy.head(features), value

    before = outputs()
    wind.neg_()
    assert torch.equal(before[0], outputs()[0]) and not torch.allclose(before[1], outputs()[1])
    assert algorithm.policy.act({"seen": [0.5]}).shape == (1,)


def test_a_privileged_critic_explains_more(engine):
    def explained(env, **settings):
        engine(2048, log_every=512, callbacks=[witness := Witness()]).fit(
            PPO(gamma=0.3, rollout_steps=32, **settings), env
        )
        return witness.rows[-1]["stats/explained_variance"]

    blind = Env(Windy).wrap(gym.wrappers.FilterObservation, filter_keys=["seen"])
    assert explained(Windy, **HIDDEN) > 0.7 > 0.2 > explained(blind)


def test_what_cannot_be_is_refused():
    for settings, message in (("stat", "Did you mean"), (("state", "seen"), "nothing to see")):
        with pytest.raises(UsageError, match=message):
            built(PPO(privileged_keys=settings), Windy)
    with pytest.raises(UsageError, match=r"needs Discrete or continuous.*ppo"):
        built(SAC(), Mixed)
    with pytest.raises(UsageError, match="is or holds a Text"):
        built(PPO(), lambda: Strict(Discrete(2), Dict(say=gym.spaces.Text(3))))
