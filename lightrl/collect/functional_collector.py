"""Rollouts of a FunctionalEnv as graphs, and as any other environment's wherever a graph would not do."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.aliases import StateDict
from lightrl.collect.actor import initial_state
from lightrl.collect.collector import ArrayCollector
from lightrl.collect.episodes import Episode
from lightrl.collect.traced_rollout import Carry, Finishing, Player, Stepping, write_carry
from lightrl.envs.access import EnvRequest
from lightrl.envs.functional_batch import FunctionalBatch, metrics_in
from lightrl.envs.spaces import MASK_KEY, Tree
from lightrl.envs.step import map_tree
from lightrl.errors import Untraceable
from lightrl.fast import switch
from lightrl.fast.batches import batch_of
from lightrl.fast.traces import reason_for, setter
from lightrl.policies.base import on_device
from lightrl.runtime import notes

_CALM_STEPS = 1000  # that are taken eagerly after a change, since tracing anew takes about as long


class FunctionalCollector(ArrayCollector):
    """While the graphs run, their carry is ahead of the actor and the environments.

    Attributes:
        lasting: the batch that every rollout overwrites, where only replay sees it. It is locked.
    """

    envs: FunctionalBatch
    graphs: tuple[Stepping, Finishing] | None = None
    lasting: TensorDict | None = None
    _is_ahead = False
    _eager_until: float = 0  # in steps taken

    def _rollout(self) -> TensorDict:
        graphs = self.graphs
        if self.steps_taken >= self._eager_until and not (graphs and graphs[0].is_sealed()):
            with self.policy.acting():
                graphs = self._checked_graphs()
        if graphs is None or self.steps_taken < self._eager_until:
            self._catch_up()
            return super()._rollout()
        stepping, finishing = graphs
        if not self._is_ahead:
            write_carry(stepping.carry, self._carry())
            finishing.first_state.copy_(stepping.carry.state["core"])
            self._is_ahead = True
        self.policy._follow_schedules()
        self._put_version(self.version)
        stepping.run()
        finishing.run()
        self.episodes = self.take_news()
        self.steps_taken += self.plan.steps
        self._info.report_unseen(self.steps_taken, has_had_its_chance=bool(self.episodes))
        if self.lasting is not None and switch.state.seal:
            return self.lasting
        batch = batch_of(map_tree(Tensor.clone, finishing.rollout), (self.envs.num_envs, self.plan.steps))
        return batch if self.envs.device.type == "cpu" else batch.to(self.envs.device)

    def take_news(self) -> list[Episode]:
        """The episodes that the graphs' latest rollout has ended, unless it is to be refused."""
        assert self.graphs is not None
        stepping, finishing = self.graphs
        has_ended, is_odd = finishing.summary
        if is_odd:
            self._look_closely(_arrays(finishing.rollout))
        return _episodes(stepping.kept) if has_ended else []

    def count_frames(self, batch: TensorDict) -> int:
        return batch.batch_size.numel()

    def _checked_graphs(self) -> tuple[Stepping, Finishing] | None:
        if not switch.nothing_watches_all():
            return None
        if self.graphs is not None and (news := self.graphs[0].is_outdated()):
            self._pause(f"{news} has changed" if news is not True else "an object has gained an attribute")
        elif self.graphs is None:
            try:
                self.graphs = self._compile()
            except Exception as error:  # if the user's code is at fault, it will raise again
                self._eager_until = np.inf
                notes.warn("rollouts", f"Rollouts run eagerly, because {reason_for(error)}.")
        return self.graphs

    def _pause(self, reason: str) -> None:
        self._catch_up()
        self.graphs = self.lasting = None
        self._eager_until = max(self._eager_until, self.steps_taken + _CALM_STEPS)
        notes.warn("changes", f"Rollouts run eagerly for {_CALM_STEPS:,} steps after each change, and {reason}.")

    def _compile(self) -> tuple[Stepping, Finishing]:
        if self.plan.stop_at_episode_end or self.envs.bootstraps_success:
            raise Untraceable("of update_at_episode_end" if self.plan.stop_at_episode_end else "of bootstrap_success")
        self._catch_up()
        placement, player = self.placement, Player(self.policy, self.envs, self.plan)
        state = initial_state(self.policy, self.envs.num_envs, placement.first_env, placement.all_envs)
        carry = self._carry()._replace(state=state)  # so that its layout does not depend on when this is
        stepping = Stepping.compiled(player, carry, self._steps_between_states, placement.compiled)
        finishing = Finishing.compiled(stepping, self._bounds, placement.first_env)
        for graph in (stepping, finishing):
            graph.runnable.run(0)
        for key, values in stepping.kept["info"].items():
            self._info.shape_of(key, [tuple(values.shape[2:])])
        self._put_version = setter(finishing.version)
        if self.plan.is_for_replay and self.envs.device.type == "cpu" and not placement.is_shown:  # replay copies it at once
            self.lasting = batch_of(finishing.rollout, (self.envs.num_envs, self.plan.steps)).lock_()
        return stepping, finishing

    def _carry(self) -> Carry:
        actor, counter, device = self.actor, self.counter, self.envs.device
        assert actor.sources is not None
        _, reward, *previous = actor.sources
        state = actor.state | on_device(self.policy.preprocessor.memory(*previous), device)
        total = counter.total_reward.astype(np.float32 if device.type == "mps" else float)
        arrays = {"observation": self._observation, "reward": reward.astype(np.float32), "inputs": actor.inputs}
        arrays |= {"total_reward": total, "length": counter.length}
        return Carry(rows=self.envs.rows, state=state, **on_device(arrays, device))

    def _catch_up(self) -> None:
        """Brings the actor and the environments to where the graphs are."""
        if not self._is_ahead or self.graphs is None:
            return
        carry, actor, self._is_ahead = map_tree(Tensor.clone, self.graphs[0].carry), self.actor, False
        self.envs.rows, host = carry.rows, _arrays(carry._replace(rows=None))
        self._observation, actor.inputs = host.observation, host.inputs
        self.counter.total_reward, self.counter.length = host.total_reward.astype(float), host.length
        frames, action = (host.state.get(key) for key in ("frames", "action"))
        actor.state = {key: each for key, each in carry.state.items() if key not in ("frames", "action")}
        actor.sources = self.policy.preprocessor.own(host.observation), host.reward, frames, action

    def _look_closely(self, rollout: dict[str, Tree]) -> None:
        observations = rollout["next"]["observation"], rollout["observation"]
        self._refuse_non_finite(rollout["next"]["reward"], *observations)
        self._warn_outside_bounds(*observations)
        if MASK_KEY in rollout:
            self.actor.check_mask(np.concatenate(rollout[MASK_KEY]))

    def ask(self, request: EnvRequest) -> list[object]:
        answers = super().ask(request)
        if request.lasts and self.steps_taken:
            self._pause(f"{request.name} has been set")
        return answers

    def state_dict(self) -> StateDict:
        self._catch_up()
        return super().state_dict()

    def _own_state(self) -> dict[str, Any]:
        is_waiting = self.steps_taken < self._eager_until < np.inf
        return super()._own_state() | ({"_eager_until": self._eager_until} if is_waiting else {})


def _episodes(kept: dict[str, Tree]) -> list[Episode]:
    """In the order in which they ended."""
    ends, info = _arrays(kept["episodes"]), _arrays(kept["metrics"])
    times, rows = ends["done"].T.nonzero()
    info = map_tree(lambda each: each[rows, times], info)
    totals, lengths = (ends[name][rows, times].tolist() for name in ("total_reward", "length"))
    return [Episode(*each, metrics_in(info, at) if info else {}) for at, each in enumerate(zip(totals, lengths, strict=True))]


def _arrays(tensors: Tree) -> Tree:
    return map_tree(lambda each: each.numpy(force=True), tensors)
