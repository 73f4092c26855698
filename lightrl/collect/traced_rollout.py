"""A rollout as two graphs: a step that is repeated, and one that makes a batch of the steps."""

from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Box
from torch import Tensor

from lightrl.aliases import PolicyState
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.traced_envs import EnvsInGraph, EnvsOnHost
from lightrl.envs.spaces import MASK_KEY, Tree, named_leaves
from lightrl.envs.step import map_tree
from lightrl.errors import Untraceable
from lightrl.fast import compiling
from lightrl.fast.traces import Trace
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import Policy, StepInput
from lightrl.policies.rollout import Transitions, build_rollout, with_privileged


class Carry(NamedTuple):
    """All that one step hands to the next.

    Attributes:
        envs: their state, if the graph holds it.
        observation: with any privileged keys.
        reward: that came with it.
        inputs: what the policy's networks read of it.
        state: the policy's, with its memory of frames and actions.
    """

    envs: Tree
    observation: Tree
    reward: Tensor
    inputs: PolicyInput
    state: PolicyState


class Player:
    """Acts and observes on tensors, as an Actor does on arrays."""

    def __init__(self, policy: Policy, envs: EnvsInGraph | EnvsOnHost) -> None:
        self.policy, self.envs = policy, envs

    def play(self, carry: Carry) -> tuple[Carry, dict[str, Tree]]:
        """The next carry, and what is kept of the step."""
        policy, preprocessor, inputs = self.policy, self.policy.preprocessor, carry.inputs
        given = StepInput(preprocessor.own(carry.observation), inputs.is_init, carry.reward, inputs.mask)
        action, extras, state = policy.step(given, carry.state, True)
        envs, step, ends = self.envs.step(carry.envs, action)
        (seen, mask), (final, final_mask), reward, terminated, truncated = step[:5]
        chosen, done = preprocessor.encode(action) if preprocessor.is_recurrent else None, terminated | truncated
        nowhere = torch.zeros_like(done)
        led_to = preprocessor.advance(preprocessor.own(final), final_mask, nowhere, inputs.observation, chosen, reward)
        following = preprocessor.restart(preprocessor.begin(preprocessor.own(seen), mask, done), led_to)
        steps = Transitions(inputs, action, extras, led_to, reward, terminated, truncated, info=dict(step.info))
        observations = {"before": carry.observation, "after": final} if policy.spaces.privileged else {}
        return Carry(envs, seen, reward, following, state), {"steps": steps, "observations": observations, "ends": ends}


class _Graph(Trace):
    is_compiled: bool  # otherwise its operations are called one by one

    def _compile(self, graph: Any, inputs: Any, device: Any) -> compiling.Runnable:
        return super()._compile(graph, inputs, device) if self.is_compiled else compiling.Interpreted(graph, inputs)


class Stepping(_Graph):
    """Moves the `carry` on by a rollout, and fills the [N, T, ...] tensors of `kept`.

    Attributes:
        states: the core's, after each `every` steps.
        reads_modes: whether the policy has a layer that depends on eval mode.
    """

    def __init__(self, player: Player, carry: Carry, plan: RolloutPlan, every: int, is_compiled: bool) -> None:
        super().__init__(carry.reward.device, plan.steps)
        self.player, self.plan, self.every, self.is_compiled = player, plan, every, is_compiled
        self.carry = map_tree(lambda each: self.zeros(*each.shape, dtype=each.dtype).copy_(each), carry)
        rows, size = carry.state["core"].shape
        self.states = self.zeros(rows, -(-self.times // every), size, dtype=torch.float32)
        self._record(player.play, {})
        self.reads_modes = self.reads.snapshot.has("training")

    def _function(self) -> list[Tensor]:
        carry, kept = self.player.play(map_tree(Tensor.clone, self.carry))  # the user's code may write to its own
        self.kept = map_tree(self._column, kept)
        self.states.index_copy_(1, self.time // self.every, carry.state["core"][:, None])
        write_carry(self.carry, carry)
        return []

    def _column(self, values: Tensor) -> Tensor:
        column = self.zeros(len(values), self.times, *values.shape[1:], dtype=values.dtype)
        return column.index_copy_(1, self.time, values[:, None])


def write_carry(own: Carry, new: Carry) -> None:
    places, values = _by_path(own), _by_path(new)
    if places.keys() != values.keys():
        raise Untraceable("the policy's state gains or loses an entry as it acts")
    for path, place in places.items():
        if isinstance(place, Tensor):
            place.copy_(torch.as_tensor(values[path]))
        elif place != values[path]:
            raise Untraceable("the policy's state holds a value that is not a tensor")


def _by_path(tree: Tree, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    if not isinstance(branches := tree._asdict() if hasattr(tree, "_fields") else tree, dict):
        return {path: tree}
    return {place: leaf for key, each in branches.items() for place, leaf in _by_path(each, (*path, key)).items()}


class Finishing(_Graph):
    """Makes the rollout. The host then needs to look at it only if `summary` says so.

    Attributes:
        first_state: the core's, before the rollout.
    """

    def __init__(self, stepping: Stepping, bounds: dict[str, Box], first_env: int) -> None:
        super().__init__(stepping.device, 1)
        self.stepping, self.is_compiled, self.first_env = stepping, stepping.is_compiled, first_env
        self.first_state = self.zeros(*stepping.carry.state["core"].shape, dtype=torch.float32)
        self.version = self.zeros(dtype=torch.int64)
        self.bounds = {
            name: [torch.tensor(each, device=self.device) for each in (space.low, space.high)]
            for name, space in bounds.items()
        }
        self._record(stepping.player.policy.preprocessor.own, {})

    def _function(self) -> list[Tensor]:
        plan, kept, states = self.stepping.plan, self.stepping.kept, self.stepping.states
        policy, steps = self.stepping.player.policy, kept["steps"]
        zeros = torch.zeros_like(steps.reward)
        steps = steps._replace(info={key: steps.info.get(key, zeros) for key in plan.info_keys})
        if seen := kept["observations"]:
            steps = steps._replace(
                inputs=with_privileged(policy, steps.inputs, seen["before"]),
                next_inputs=with_privileged(policy, steps.next_inputs, seen["after"]),
            )
        if policy.state_size:
            steps = steps._replace(state=torch.cat([self.first_state[:, None], states[:, :-1]], 1), next_state=states)
            self.first_state.copy_(states[:, -1])
        rollout = build_rollout(policy, steps, needs_log_prob=plan.needs_log_prob)
        rows = self.first_env + torch.arange(len(zeros), device=self.device)
        rollout["collector"] = {"traj_ids": zeros.long() + rows[:, None], "policy_version": zeros.long() + self.version}
        summary = torch.stack([rollout["next"]["done"].any(), self._is_odd(rollout)])
        self._layout = rollout
        return [summary, *_by_path(rollout).values()]

    def _is_odd(self, rollout: dict[str, Tree]) -> Tensor:
        """Whether a value is not finite or is outside its space, or a mask allows nothing."""
        findings = [~rollout["next"]["reward"].isfinite()]
        for observation in (rollout["observation"], rollout["next"]["observation"]):
            for name, leaf in named_leaves(observation).items():
                findings += [~leaf.isfinite()] if leaf.is_floating_point() else []
                findings += (
                    [(leaf < self.bounds[name][0]) | (leaf > self.bounds[name][1])] if name in self.bounds else []
                )
        if MASK_KEY in rollout:
            parts = rollout[MASK_KEY].split_with_sizes(self.stepping.player.policy.spaces.actions.choices, -1)
            findings += [~part.any(-1) for part in parts]
        return torch.stack([each.any() for each in findings]).any()

    @property
    def summary(self) -> list[bool]:
        """Whether any episode has ended, and whether anything is odd."""
        return self.runnable.outputs[0].tolist()

    @property
    def rollout(self) -> dict[str, Tree]:
        leaves = iter(self.runnable.outputs[1:])
        return map_tree(lambda _: next(leaves), self._layout)
