"""Rollouts from a simulator that gives tensors. They stay on its device, and the host reads a few numbers a rollout."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.collect.collector import ArrayCollector, RolloutPlan, refuse_own_keys
from lightrl.collect.episodes import EpisodeCounter
from lightrl.collect.source import Totals, WorkerSpec, add_totals
from lightrl.collect.team_collector import TeamCollector
from lightrl.envs.spaces import MASK_KEY, map_leaves, named_leaves
from lightrl.envs.tensor_env import TensorEnv, where_rows
from lightrl.errors import RunError, UsageError
from lightrl.fast.batches import batch_of
from lightrl.functional.sequences import STATE_PIECES, spread_states
from lightrl.networks.trunk import PolicyInput
from lightrl.policies.base import LOG_PROB, Policy
from lightrl.policies.team import TeamPolicy
from lightrl.runtime.seeding import derive_seed

_INPUT_KEYS = ("observation", "is_init", "feedback", MASK_KEY)
_EPISODES_KEPT = 100  # over all rows, for scoring a simulator of which there is only one


def open_collector(policy: Policy | TeamPolicy, plan: RolloutPlan, placement: WorkerSpec) -> Any:
    """For a simulator on another device than the policy, the collector's `policy` is a copy."""
    if isinstance(policy, TeamPolicy):
        return TeamCollector(policy, plan, placement)
    made = placement.make(policy.spaces)
    if not isinstance(made, TensorEnv):
        return ArrayCollector(policy, plan, placement, made)
    if plan.stop_at_episode_end:
        raise UsageError("update_at_episode_end would read the simulator's device at every step. Leave it out.")
    acting = policy if policy.device == made.device else copy.deepcopy(policy).to(made.device)
    return TensorCollector(acting, plan, placement, made)


def on_host(batch: TensorDict) -> TensorDict:
    return batch if batch.device is None else batch.cpu().clear_device_()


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
    """Its batches also have `next.lost`: true where an episode was cut, and the simulator did not say what it reached.

    `next` then repeats the step's own inputs, so that a value is bootstrapped from those and never from a reset.

    Attributes:
        logged: the sum and the count of each number under the simulator's `extras["log"]`, in the latest rollout.
    """

    envs: TensorEnv

    def _begin(self, seed: int) -> None:
        from lightrl.collect.torchrl_loop import keyed

        first, count, state = (
            self.envs.reset_tensors(seed),
            self.envs.num_envs,
            self.policy.initial_state(self.envs.num_envs),
        )
        self.envs.stagger(seed)
        self.envs.latest = {}
        if "exploration" in state:
            place = self.placement
            state["exploration"] |= {"rank": place.first_env + torch.arange(count), "total": place.all_envs or count}
        now = keyed(first) | {"is_init": torch.ones(count, dtype=torch.bool, device=self.envs.device)}
        self._observation = None
        self._start(now, state, None, None, self.envs.midway.numpy(force=True).copy(), self.envs.resets, seed)

    def _start(self, now: Any, state: Any, last: Any, reached: Any, midway: np.ndarray, resets: int, seed: int) -> None:
        from lightrl.collect.torchrl_loop import Acting, Stepping, make_collector

        self._stepping, self._acting = Stepping(self.envs, self.policy, now), Acting(self.policy, explore=True)
        self._torchrl = make_collector(self._stepping, self._acting, self.plan.steps)
        self._acting.state, self._reached, self._midway, self._resets = state, reached, midway, resets
        self._seed, self.envs.is_training = seed, True
        self._acting._last = None if last is None else TensorDict(next={"reward": last})

    def _rollout(self) -> TensorDict:
        if self._resets != self.envs.resets:  # it was saved after an evaluation had played on it
            self._begin(derive_seed(self._seed, "again", self.envs.resets))
            self.counter = EpisodeCounter(self.envs.num_envs)
        self._stepping.reports = []
        self._acting.begin_rollout(self._steps_between_states)
        with self.policy.acting():
            now = self._torchrl.rollout().to_dict()
        after, shape = now.pop("next"), tuple(now["is_init"].shape)
        refuse_own_keys(now.keys() - {*_INPUT_KEYS, "action"})
        if self.plan.needs_log_prob and LOG_PROB not in now:
            raise UsageError(f"An on-policy method needs the extra {LOG_PROB!r}. Have the policy's `choose` return it.")
        now.setdefault(LOG_PROB, torch.zeros_like(after["reward"]))
        now["weight"] = (~after.pop("idle")).float()
        infos, metrics, logs = zip(*self._stepping.reports, strict=True)
        self.logged = _totals(logs)
        self._look_over(now, after, metrics)
        self._perceive(now, after)
        if self.plan.info_keys:
            after["info"] = {key: self._column(key, infos) for key in self.plan.info_keys}
        self.steps_taken += shape[1]
        self._info.report_unseen(self.steps_taken, has_had_its_chance=bool(self.episodes))
        rows = torch.arange(shape[0], device=self.envs.device)[:, None].repeat(1, shape[1])
        origin = {"traj_ids": rows + self.placement.first_env, "policy_version": torch.full_like(rows, self.version)}
        batch = batch_of({**now, "next": after, "collector": origin}, shape)
        return batch if self.envs.device.type == "cpu" else batch.to(self.envs.device)

    def _look_over(self, now: dict[str, Any], after: dict[str, Any], reports: Any) -> None:
        """Checks for NaN, and counts the episodes. This is where the host reads."""
        leaves = [*named_leaves(now["observation"]).values(), *named_leaves(after["observation"]).values()]
        is_sound = torch.stack(
            [leaf.sum().isfinite() for leaf in leaves if leaf.is_floating_point()] or [now["weight"].any()]
        ).all()
        if MASK_KEY in now:
            parts = now[MASK_KEY].split_with_sizes(self.policy.spaces.actions.choices, -1)
            is_sound &= torch.stack([part.any(-1) | (now["weight"] == 0) for part in parts]).all()
        columns = after["reward"], after["done"], now["weight"], is_sound.expand_as(now["weight"])
        reward, done, weight, sound = torch.stack([each.float() for each in columns]).numpy(force=True)
        if not (sound.all() and np.isfinite(reward).all()):
            seen, reached = (
                map_leaves(lambda leaf: leaf.numpy(force=True), each["observation"]) for each in (now, after)
            )
            self._refuse_non_finite(seen, reached, reward)
            if MASK_KEY in now:
                raise RunError(
                    "action_mask forbids every action in an episode that has not ended. End it, or allow one."
                )
        self._count_episodes(reward, (done > 0) & (weight > 0), weight > 0, reports)

    def _count_episodes(self, reward: np.ndarray, ended: np.ndarray, counted: np.ndarray, reports: Any) -> None:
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

    def _column(self, key: str, infos: Any) -> Tensor:
        shape = self._info.shape_of(key, [tuple(info[key].shape[1:]) for info in infos if key in info])
        missing = torch.zeros(self.envs.num_envs, *shape, device=self.envs.device)
        return torch.stack([info.get(key, missing) for info in infos], 1)

    def _perceive(self, now: dict[str, Any], after: dict[str, Any]) -> None:
        """Replaces the observations by what the policy's networks read of them."""
        preprocessor, shape, lost = self.policy.preprocessor, now["is_init"].shape, after["lost"]
        given = [PolicyInput(each["observation"], now["is_init"], None, each.get(MASK_KEY)) for each in (now, after)]
        if preprocessor.is_recurrent or preprocessor.kept:
            seen, reached = self._unroll(given[0], given[1], now["action"], after["reward"])
            reached = seen.map(lambda *pair: where_rows(lost, *pair), reached)
        else:
            flat = (each.map(lambda leaf: leaf.flatten(0, 1)) for each in given)
            views = (preprocessor.begin(preprocessor.own(each.observation), each.mask, each.is_init) for each in flat)
            seen, reached = (each.map(lambda leaf: leaf.unflatten(0, shape)) for each in views)
            reached = reached._replace(is_init=torch.zeros_like(lost))
        for keys, inputs, raw in zip((now, after), (seen, reached), given, strict=True):
            keys |= {key: each for key, each in zip(_INPUT_KEYS, inputs, strict=True) if each is not None}
            if self.policy.spaces.privileged:
                hidden = preprocessor.for_critics(map_leaves(lambda leaf: leaf.flatten(0, 1), raw.observation))
                keys["observation"] |= map_leaves(lambda leaf: leaf.unflatten(0, shape), hidden)
        if self.policy.trunk.has_large_state:
            now[STATE_PIECES] = spread_states(torch.stack(self._acting.states, 1), self._steps_between_states)
        elif self.policy.state_size:
            now["state"] = torch.stack(self._acting.states, 1)
            later = torch.cat([now["state"][:, 1:], self._core_state()[:, None]], 1)
            after["state"] = where_rows(lost, now["state"], later)

    def _unroll(self, now: PolicyInput, after: PolicyInput, action: Tensor, reward: Tensor) -> list[PolicyInput]:
        preprocessor, steps = self.policy.preprocessor, []
        for time in range(action.shape[1]):
            given, final = (each.map(lambda leaf: leaf[:, time]) for each in (now, after))  # noqa: B023
            seen = preprocessor.begin(preprocessor.own(given.observation), given.mask, given.is_init)
            seen = seen if self._reached is None else preprocessor.restart(seen, self._reached)
            chosen = preprocessor.encode(action[:, time]) if preprocessor.is_recurrent else None
            self._reached = preprocessor.advance(
                preprocessor.own(final.observation),
                final.mask,
                torch.zeros_like(given.is_init),
                seen.observation,
                chosen,
                reward[:, time],
            )
            steps.append((seen, self._reached))
        return [first.map(lambda *leaves: torch.stack(leaves, 1), *rest) for first, *rest in zip(*steps, strict=True)]

    def _core_state(self) -> Tensor:
        assert self._acting.state is not None
        return self._acting.state["core"]

    def _save_acting(self) -> Any:
        last = None if self._acting._last is None else self._acting._last["next", "reward"]
        return self._stepping.now, self._acting.state, last, self._reached, self._midway, self._resets, self._seed

    def _load_acting(self, core: Tensor, acting: Any) -> None:
        self._start(*acting)
