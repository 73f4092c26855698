"""Rollouts as graphs, and step by step wherever a graph would not do."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from lightrl.aliases import StateDict
from lightrl.collect.actor import initial_state, without_memory
from lightrl.collect.collector import ArrayCollector, RolloutPlan
from lightrl.collect.episodes import Episode
from lightrl.collect.source import WorkerSpec
from lightrl.collect.traced_envs import EnvsInGraph, EnvsOnHost, as_arrays
from lightrl.collect.traced_rollout import Carry, Finishing, Player, Stepping, write_carry
from lightrl.envs.batched import BatchedEnv, EnvList
from lightrl.envs.functional_batch import FunctionalBatch
from lightrl.envs.spaces import MASK_KEY
from lightrl.envs.step import map_tree
from lightrl.errors import Untraceable
from lightrl.fast import switch
from lightrl.fast.batches import batch_of
from lightrl.fast.traces import reason_for, setter
from lightrl.policies.base import Policy, on_device
from lightrl.runtime import notes

_CALM_STEPS = 1000  # that are taken eagerly after a change, since tracing anew takes about as long
_MOST_NEW_NAMES = 10
_LARGEST_OBSERVATION = 1024  # numbers, beyond which copying them costs more than Python does


def is_worth_graphs(policy: Policy, plan: RolloutPlan, placement: WorkerSpec, envs: BatchedEnv) -> bool:
    """On a device a FunctionalEnv is always traced, since its steps would otherwise be read back one by one."""
    if isinstance(envs, FunctionalBatch):
        return placement.compiled or (switch.is_on() and envs.device.type != "cpu")
    size = sum(math.prod(leaf.shape or ()) for leaf in envs.spaces.observations.leaves.values())
    if type(envs) is not EnvList or size > _LARGEST_OBSERVATION or plan.info_keys or plan.stop_at_episode_end:
        return False
    return placement.compiled and placement.compiled_from is not None and policy.device.type == "cpu"


class CompiledCollector(ArrayCollector):
    """While the graphs run, their carry is ahead of the actor.

    Attributes:
        lasting: the batch that every rollout overwrites, where only replay sees it. It is locked.
    """

    graphs: tuple[Stepping, Finishing] | None = None
    lasting: TensorDict | None = None
    _is_ahead = _is_refused = False
    _eager_until = 0  # in steps taken
    _new_names = 0

    @property
    def is_functional(self) -> bool:
        return isinstance(self.envs, FunctionalBatch)

    def _rollout(self) -> TensorDict:
        if (graphs := self._ready_graphs()) is None:
            self._catch_up()
            return super()._rollout()
        stepping, finishing = graphs
        if not self._is_ahead:
            write_carry(stepping.carry, self._carry(stepping.player))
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
        return batch if stepping.device.type == "cpu" else batch.to(stepping.device)

    def take_news(self) -> list[Episode]:
        """The episodes that the graphs' latest rollout has ended, unless it is to be refused."""
        assert self.graphs is not None
        stepping, finishing = self.graphs
        has_ended, is_odd = finishing.summary
        if is_odd:
            rollout = as_arrays(finishing.rollout)
            observations = rollout["next"]["observation"], rollout["observation"]
            self._refuse_non_finite(rollout["next"]["reward"], *observations)
            self._warn_outside_bounds(*observations)
            self.actor.check_mask(np.concatenate(rollout[MASK_KEY]) if MASK_KEY in rollout else None)
        return stepping.player.envs.episodes(stepping.kept["ends"]) if has_ended else []

    def count_frames(self, batch: TensorDict) -> int:
        return batch.batch_size.numel()

    def _ready_graphs(self) -> tuple[Stepping, Finishing] | None:
        self._drop_outdated_graphs()
        if self._is_refused or self.steps_taken < self._eager_until:
            return None
        if not (switch.state.seal or switch.nothing_watches_all()):
            return None
        if not self._is_ahead:
            try:
                self.graphs = self.graphs or self._compile()
                if not self.is_functional and self.steps_taken < (self.placement.compiled_from or 0):
                    return None
                self._finish_building(*self.graphs)
            except Exception as error:  # if the user's code is at fault, it will raise again
                self._is_refused, self.graphs = True, None
                self._tell(f"Rollouts run eagerly, because {reason_for(error)}.")
        return self.graphs

    def _drop_outdated_graphs(self) -> None:
        if self.graphs is None or (stepping := self.graphs[0]).is_sealed():
            return
        with self.policy.acting() if stepping.reads_modes else nullcontext():
            news = stepping.is_outdated()
        if not news:
            return
        self._catch_up()
        self.graphs = self.lasting = None
        self._new_names += news is True  # a resumed run may gain them at other times, so a few must change nothing
        if news is not True or self._new_names > _MOST_NEW_NAMES:
            self._eager_until, what = self.steps_taken + _CALM_STEPS, "an attribute" if news is True else news
            self._tell(f"Rollouts run eagerly for {_CALM_STEPS:,} steps after each change, such as this of {what}.")

    def _tell(self, message: str) -> None:
        if self.is_functional:  # any other environment takes most of a rollout's time itself
            notes.warn(message.partition(",")[0], message)

    def _compile(self) -> tuple[Stepping, Finishing]:
        if self.plan.stop_at_episode_end or (self.is_functional and self.envs.bootstraps_success):
            raise Untraceable("of update_at_episode_end" if self.plan.stop_at_episode_end else "of bootstrap_success")
        placement, kind = self.placement, EnvsInGraph if self.is_functional else EnvsOnHost
        player = Player(self.policy, kind(self))
        state = initial_state(self.policy, self.envs.num_envs, placement.first_env, placement.all_envs)
        carry = self._carry(player)._replace(state=state)  # so that its layout does not depend on when this is
        with self.policy.acting():
            stepping = Stepping.compiled(player, carry, self.plan, self._steps_between_states, placement.compiled)
        return stepping, Finishing.compiled(stepping, self._bounds, placement.first_env)

    def _finish_building(self, stepping: Stepping, finishing: Finishing) -> None:
        for graph in (stepping, finishing):
            graph.runnable.run(0)
        for key, values in stepping.kept["steps"].info.items():
            self._info.shape_of(key, [tuple(values.shape[2:])])
        self._put_version = setter(finishing.version)
        is_unseen = self.plan.is_for_replay and not self.placement.is_shown and stepping.device.type == "cpu"
        if is_unseen and self.lasting is None:
            self.lasting = batch_of(finishing.rollout, (self.envs.num_envs, self.plan.steps)).lock_()

    def _carry(self, player: Player) -> Carry:
        actor = self.actor
        if actor.sources is None:
            raise Untraceable("its episodes were saved in format 1")
        own, reward, *previous = actor.sources
        observation = self._observation if self.policy.spaces.privileged else own
        arrays = {"observation": observation, "reward": reward.astype(np.float32), "inputs": actor.inputs}
        state = actor.state | on_device(self.policy.preprocessor.memory(*previous), actor.device)
        return Carry(envs=player.envs.take_state(self), state=state, **on_device(arrays, actor.device))

    def _catch_up(self) -> None:
        """Brings the actor and the environments to where the graphs are."""
        if not self._is_ahead or self.graphs is None:
            return
        carry, actor, self._is_ahead = map_tree(torch.clone, self.graphs[0].carry), self.actor, False
        self.graphs[0].player.envs.give_state(self, carry.envs)
        host = as_arrays(carry._replace(envs=None))
        self._observation, actor.inputs = host.observation, host.inputs
        frames, action = (host.state.get(key) for key in ("frames", "action"))
        actor.state = without_memory(carry.state)
        actor.sources = self.policy.preprocessor.own(host.observation), host.reward, frames, action

    def _start_afresh(self, reason: str) -> None:
        self.graphs, self.lasting, self._is_ahead = None, None, False
        super()._start_afresh(reason)

    def state_dict(self) -> StateDict:
        self._drop_outdated_graphs()  # a resumed run could not tell that something has changed
        self._catch_up()
        return super().state_dict()

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"_eager_until": self._eager_until}
