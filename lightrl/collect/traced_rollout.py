"""A rollout of a FunctionalEnv as two graphs: a step that is repeated, and one that makes a batch of the steps."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_unflatten

from lightrl.aliases import PolicyState
from lightrl.collect.collector import RolloutPlan
from lightrl.envs import functional_rows
from lightrl.envs.functional_batch import METRIC_KEYS, FunctionalBatch
from lightrl.envs.info import entry
from lightrl.envs.spaces import MASK_KEY, Tree, follow_path, named_leaves
from lightrl.envs.step import Observation, map_tree
from lightrl.errors import Untraceable
from lightrl.fast import compiling
from lightrl.fast.traces import Trace
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import Policy, StepInput
from lightrl.policies.rollout import Transitions, build_rollout, with_privileged


class Carry(NamedTuple):
    """All that one step hands to the next.

    Attributes:
        observation: with any privileged keys.
        reward: that came with it.
        inputs: what the policy's networks read of it.
        state: the policy's, with its memory of frames and actions.
        total_reward, length: of each episode so far.
    """

    rows: functional_rows.Rows
    observation: Tree
    reward: Tensor
    inputs: PolicyInput
    state: PolicyState
    total_reward: Tensor
    length: Tensor


class Player:
    """Acts and steps on tensors, as an Actor and a FunctionalBatch do on arrays. Nothing in it changes."""

    def __init__(self, policy: Policy, envs: FunctionalBatch, plan: RolloutPlan) -> None:
        self.policy, self.env, self.plan, self.codec = policy, envs.env, plan, envs.spaces.observations
        self.to_env = policy.spaces.actions.on_tensors(envs.device)
        self.dtypes = {name: torch.from_numpy(np.zeros(0, each.dtype)).dtype for name, each in self.codec.leaves.items()}
        self.shapes = {name: each.shape for name, each in self.codec.leaves.items()}
        self.starts = {name: torch.tensor(each, device=envs.device) for name, each in self.codec.starts.items()}

    def play(self, carry: Carry) -> tuple[Carry, dict[str, Tree]]:
        """The next carry, and what is kept of the step."""
        policy, preprocessor, inputs = self.policy, self.policy.preprocessor, carry.inputs
        given = StepInput(preprocessor.own(carry.observation), inputs.is_init, carry.reward, inputs.mask)
        action, extras, state = policy.step(given, carry.state, True)
        moved = functional_rows.move(self.env, carry.rows, self.to_env(action))
        seen, final, done = self._see(moved.observation), self._see(moved.final), moved.terminated | moved.truncated
        chosen = preprocessor.encode(action) if preprocessor.is_recurrent else None
        led_to = preprocessor.advance(
            preprocessor.own(final.values), final.mask, torch.zeros_like(done), inputs.observation, chosen, moved.reward
        )
        following = preprocessor.restart(preprocessor.begin(preprocessor.own(seen.values), seen.mask, done), led_to)
        total, length = carry.total_reward + moved.reward, carry.length + 1
        asked = {key: each.float() for key in self.plan.info_keys if (each := entry(moved.info, key)) is not None}
        kept = {
            "steps": Transitions(inputs, action, extras, led_to, moved.reward, moved.terminated, moved.truncated),
            "observations": {"before": carry.observation, "after": final.values} if policy.spaces.privileged else {},
            "info": asked,
            "episodes": {"done": done, "total_reward": total, "length": length},
            "metrics": {key: moved.info[key] for key in METRIC_KEYS if key in moved.info},
        }
        return Carry(moved.rows, seen.values, moved.reward, following, state, total.where(~done, 0), length * ~done), kept

    def _see(self, observation: Observation) -> Observation:
        values, mask = observation
        leaves = {}
        for name, path in self.codec.paths.items():
            leaf = follow_path(values, path)
            leaf = leaf.reshape(len(leaf), *self.shapes[name]).to(self.dtypes[name])
            leaves[name] = leaf - self.starts[name] if name in self.starts else leaf
        mask = values[MASK_KEY] if mask is None and self.policy.spaces.masked else mask
        return Observation(leaves.get("", leaves), None if mask is None else mask.flatten(1).bool())


class _Graph(Trace):
    is_compiled: bool  # otherwise its operations are called one by one

    def _compile(self, graph: Any, inputs: Any, device: Any) -> compiling.Runnable:
        return super()._compile(graph, inputs, device) if self.is_compiled else compiling.Interpreted(graph, inputs)


class Stepping(_Graph):
    """Moves the `carry` on by a rollout, and fills the [N, T, ...] tensors of `kept`.

    Attributes:
        states: the core's, after each `every` steps.
    """

    def __init__(self, player: Player, carry: Carry, every: int, is_compiled: bool) -> None:
        super().__init__(carry.reward.device, player.plan.steps)
        self.player, self.every, self.is_compiled = player, every, is_compiled
        self.carry = map_tree(lambda each: self.zeros(*each.shape, dtype=each.dtype).copy_(each), carry)
        rows, size = carry.state["core"].shape
        self.states = self.zeros(rows, -(-self.times // every), size, dtype=torch.float32)
        self._record(player.play, {})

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
    places, values = (dict(tree_flatten_with_path(each)[0]) for each in (own, new))
    if places.keys() != values.keys():
        raise Untraceable("the policy's state gains or loses an entry as it acts")
    for path, place in places.items():
        if isinstance(place, Tensor):
            place.copy_(torch.as_tensor(values[path]))
        elif place != values[path]:
            raise Untraceable("the policy's state holds a value that is not a tensor")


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
        player, kept, states = self.stepping.player, self.stepping.kept, self.stepping.states
        policy, steps = player.policy, kept["steps"]
        zeros = torch.zeros_like(steps.reward)
        steps = steps._replace(info={key: kept["info"].get(key, zeros) for key in player.plan.info_keys})
        if seen := kept["observations"]:
            steps = steps._replace(
                inputs=with_privileged(policy, steps.inputs, seen["before"]),
                next_inputs=with_privileged(policy, steps.next_inputs, seen["after"]),
            )
        if policy.state_size:
            steps = steps._replace(state=torch.cat([self.first_state[:, None], states[:, :-1]], 1), next_state=states)
            self.first_state.copy_(states[:, -1])
        rollout = build_rollout(policy, steps, needs_log_prob=player.plan.needs_log_prob)
        rows = self.first_env + torch.arange(len(zeros), device=self.device)
        rollout["collector"] = {"traj_ids": zeros.long() + rows[:, None], "policy_version": zeros.long() + self.version}
        summary = torch.stack([rollout["next"]["done"].any(), self._is_odd(rollout)])
        leaves, self._layout = torch.utils._pytree.tree_flatten(rollout)
        return [summary, *leaves]

    def _is_odd(self, rollout: dict[str, Tree]) -> Tensor:
        """Whether a value is not finite or is outside its space, or a mask allows nothing."""
        findings = [~rollout["next"]["reward"].isfinite()]
        for observation in (rollout["observation"], rollout["next"]["observation"]):
            for name, leaf in named_leaves(observation).items():
                findings += [~leaf.isfinite()] if leaf.is_floating_point() else []
                findings += [(leaf < self.bounds[name][0]) | (leaf > self.bounds[name][1])] if name in self.bounds else []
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
        return tree_unflatten(self.runnable.outputs[1:], self._layout)
