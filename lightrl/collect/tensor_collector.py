"""Rollouts from a simulator that gives tensors. They stay on its device, and the host reads a few numbers a rollout."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.collect.actor import EMPTY_MASK, initial_state
from lightrl.collect.collector import ArrayCollector, RolloutPlan
from lightrl.collect.compiled_collector import CompiledCollector, is_worth_graphs
from lightrl.collect.episodes import EpisodeCounter
from lightrl.collect.source import Totals, WorkerSpec, add_totals
from lightrl.collect.team_collector import TeamCollector
from lightrl.envs.spaces import MASK_KEY, Tree, map_leaves, named_leaves
from lightrl.envs.step import Observation, Step, map_tree, take_rows
from lightrl.envs.tensor_env import Report, TensorEnv, as_array
from lightrl.errors import RunError, UsageError
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import Policy
from lightrl.policies.rollout import Transitions, build_rollout, require_same_extras, with_privileged
from lightrl.policies.team import TeamPolicy
from lightrl.runtime.seeding import derive_seed

_EPISODES_KEPT = 100  # over all rows, for scoring a simulator of which there is only one


def open_collector(policy: Policy | TeamPolicy, plan: RolloutPlan, placement: WorkerSpec) -> Any:
    """For a simulator on another device than the policy, the collector's `policy` is a copy."""
    if isinstance(policy, TeamPolicy):
        return TeamCollector(policy, plan, placement)
    made = placement.make(policy.spaces)
    if is_worth_graphs(policy, plan, placement, made):
        return CompiledCollector(policy, plan, placement, made)
    if not (isinstance(made, TensorEnv) and made.spaces.on_device):
        return ArrayCollector(policy, plan, placement, made)
    if plan.stop_at_episode_end:
        raise UsageError("update_at_episode_end would read the simulator's device at every step. Leave it out.")
    acting = policy if policy.device == made.device else copy.deepcopy(policy).to(made.device)
    return TensorCollector(acting, plan, placement, made)


def _totals(logs: Sequence[dict[str, Tensor]]) -> Totals:
    """The host reads once for each device. A NaN, which is the mean over no episodes, is left out."""
    on_device: dict[torch.device, dict[str, list[Tensor]]] = {}
    for log in logs:
        for name, values in log.items():
            on_device.setdefault(values.device, {}).setdefault(name, []).append(values)
    totals: Totals = {}
    for by_name in on_device.values():
        columns = map(torch.cat, by_name.values())
        read = torch.stack([torch.stack([each.nansum(), (~each.isnan()).float().sum()]) for each in columns]).tolist()
        pairs = zip(by_name, read, strict=True)
        add_totals(totals, {f"env/{name}": (total, int(count)) for name, (total, count) in pairs if count})
    return totals


class TensorCollector(ArrayCollector):
    """Its batches also have `next.lost`: true where an episode was cut, and its last observation was not given."""

    envs: TensorEnv

    def _begin(self, seed: int) -> None:
        from lightrl.collect.torchrl_loop import TorchRLLoop

        envs, placement = self.envs, self.placement
        self.loop = TorchRLLoop(envs, self.policy, self.plan.steps, seed)
        self.loop.module.state = initial_state(self.policy, envs.num_envs, placement.first_env, placement.all_envs)
        envs.stagger(seed)
        envs.latest, envs.is_training = {}, True
        self._midway, self._resets, self._seed = envs.midway.copy(), envs.resets, seed
        self._observation, self.counter = None, EpisodeCounter(envs.num_envs)
        self._last_inputs: PolicyInput | None = None  # what the latest step led to

    def _rollout(self) -> TensorDict:
        if self._resets != self.envs.resets:  # it was saved after an evaluation had played on it
            self._begin(derive_seed(self._seed, "again", self.envs.resets))
        rollout = build_rollout(self.policy, self._transitions(), needs_log_prob=self.plan.needs_log_prob)
        reports = self.loop.module.reports
        self.logged = _totals([each.log for each in reports])
        self._look_over(rollout, reports)
        batch = self._batch(rollout)
        return batch if self.envs.device.type == "cpu" else batch.to(self.envs.device)

    def _transitions(self) -> Transitions:
        collected, module = self.loop.rollout(self._steps_between_states), self.loop.module
        step, acted_on = self.envs.read(collected, module.reports), self.envs.observe(collected)
        del collected  # it holds a second copy of the final observations
        starts, actions, extras = zip(*module.choices, strict=True)
        require_same_extras(extras)
        action = _stack(*actions)
        inputs, next_inputs = self._perceive(acted_on, _stack(*starts), action, step)
        state = next_state = None
        if self.policy.trunk.has_large_state:
            state = _stack(*module.states)
        elif self.policy.state_size:
            state, next_state = _stack(*module.states), _stack(*module.states[1:], self._core_state())
        return Transitions(
            with_privileged(self.policy, inputs, acted_on.values),
            action,
            map_leaves(_stack, *extras),
            with_privileged(self.policy, next_inputs, step.final_observation.values),
            step.reward,
            step.terminated,
            step.truncated,
            step.valid,
            step.has_final,
            {key: self._column(key, module.reports) for key in self.plan.info_keys},
            state,
            next_state,
        )

    def _look_over(self, rollout: dict[str, Tree], reports: Sequence[Report]) -> None:
        """Checks for NaN, and counts the episodes. This is where the host reads."""
        after, valid = rollout["next"], rollout["weight"] > 0
        observations = after["observation"], rollout["observation"]
        leaves = [leaf for each in observations for leaf in named_leaves(each).values() if leaf.is_floating_point()]
        is_sound = torch.ones_like(valid)
        for leaf in leaves:
            is_sound &= leaf.sum().isfinite()
        if MASK_KEY in rollout:
            for part in rollout[MASK_KEY].split_with_sizes(self.policy.spaces.actions.choices, -1):
                is_sound &= part.any(-1) | ~valid
        columns = after["reward"], after["done"] & valid, valid, is_sound
        reward, ended, counted, sound = torch.stack([each.float() for each in columns]).numpy(force=True)
        if not (sound.all() and np.isfinite(reward).all()):
            self._refuse_non_finite(reward, *[map_leaves(as_array, each) for each in observations])
            if MASK_KEY in rollout:
                raise RunError(EMPTY_MASK)
        self._count_episodes(reward, ended > 0, counted > 0, [each.metrics for each in reports])

    def _count_episodes(
        self, reward: np.ndarray, ended: np.ndarray, counted: np.ndarray, reports: Sequence[dict[str, Tensor]]
    ) -> None:
        counter, latest, self.episodes = self.counter, dict(self.envs.latest), []
        kept = -(-_EPISODES_KEPT // self.envs.num_envs)
        times = np.flatnonzero(ended.any(0)).tolist()
        names = dict.fromkeys(name for time in times for name in reports[time])
        having = {name: [time for time in times if name in reports[time]] for name in names}
        read = {
            name: dict(zip(some, torch.stack([reports[time][name] for time in some]).numpy(force=True), strict=True))
            for name, some in having.items()
        }
        for time in range(reward.shape[1]):
            counter.total_reward += reward[:, time]
            counter.length += counted[:, time]
            for row in np.flatnonzero(ended[:, time]).tolist():
                metrics = {name: each[time][row].squeeze().tolist() for name, each in read.items() if time in each}
                episode = counter.finish(row, metrics)
                if not self._midway[row]:
                    self.episodes.append(episode)
                    latest[row] = (*latest.get(row, ()), episode)[-kept:]
                self._midway[row] = False
        self.envs.latest = latest

    def _column(self, key: str, reports: Sequence[Report]) -> Tensor:
        shape = self._info.shape_of(key, [tuple(each.info[key].shape[1:]) for each in reports if key in each.info])
        missing = torch.zeros(self.envs.num_envs, *shape, device=self.envs.device)
        return _stack(*[each.info.get(key, missing) for each in reports])

    def _perceive(
        self, acted_on: Observation, is_init: Tensor, action: Tensor, step: Step[Tensor]
    ) -> tuple[PolicyInput, PolicyInput]:
        """What the policy's networks read of the [B, T] observations, before and after each step."""
        preprocessor, nowhere = self.policy.preprocessor, torch.zeros_like(is_init)

        def begin(observation: Observation, is_init: Tensor) -> PolicyInput:
            return preprocessor.begin(preprocessor.own(observation.values), observation.mask, is_init)

        def all_at_once(observation: Observation, is_init: Tensor) -> PolicyInput:
            flat = begin(map_tree(lambda leaf: leaf.flatten(0, 1), observation), is_init.flatten())
            return flat.map(lambda leaf: leaf.unflatten(0, is_init.shape))

        if not (preprocessor.is_recurrent or preprocessor.kept):
            return all_at_once(acted_on, is_init), all_at_once(step.final_observation, nowhere)
        before, after = [], []
        for time in range(action.shape[1]):
            at = np.s_[:, time]
            inputs, (final, mask) = begin(take_rows(acted_on, at), is_init[at]), take_rows(step.final_observation, at)
            if self._last_inputs is not None:
                inputs = preprocessor.restart(inputs, self._last_inputs)
            chosen = preprocessor.encode(action[at]) if preprocessor.is_recurrent else None
            self._last_inputs = preprocessor.advance(
                preprocessor.own(final), mask, nowhere[at], inputs.observation, chosen, step.reward[at]
            )
            before.append(inputs)
            after.append(self._last_inputs)
        return map_tree(_stack, *before), map_tree(_stack, *after)

    def _core_state(self) -> Tensor:
        assert self.loop.module.state is not None
        return self.loop.module.state["core"]

    def _save_acting(self) -> tuple[object, ...]:
        module = self.loop.module
        now = {"is_init": module.is_init}
        return now, module.state, module.last_reward, self._last_inputs, self._midway, self._resets, self._seed

    def _load_acting(self, core: Tensor, acting: tuple[Any, ...]) -> None:
        now, self.loop.module.state, reward, self._last_inputs, self._midway, self._resets, self._seed = acting
        self.loop.module.go_on_from(now["is_init"], reward)
        self.envs.is_training = True


def _stack(*steps: Tensor) -> Tensor:
    return torch.stack(steps, 1)
