"""Rollouts of several agents."""

from collections.abc import Sequence
from itertools import count
from typing import TypeAlias

import numpy as np
from tensordict import TensorDict

from lightrl.aliases import StateDict
from lightrl.collect.collector import DOES_NOT_LOAD, Collector, RolloutPlan, as_tensor
from lightrl.collect.pettingzoo_batch import PettingZooBatch
from lightrl.collect.source import WorkerSpec
from lightrl.config import unpickling
from lightrl.envs import snapshots
from lightrl.envs.games import Agent, AgentStep, PettingZooAdapter
from lightrl.envs.layers import seed_spaces
from lightrl.envs.sides import cancels
from lightrl.envs.spaces import Tree
from lightrl.envs.step import map_tree, take_rows, write_rows
from lightrl.envs.teams import open_games
from lightrl.errors import RunError, UsageError
from lightrl.policies.base import Policy
from lightrl.policies.rollout import Transitions, build_rollout, find_non_finite, require_same_extras
from lightrl.policies.team import TeamPolicy
from lightrl.runtime import noise
from lightrl.storage import migrations

# Rows, and their next steps or a late reward for their latest.
Entry: TypeAlias = tuple[np.ndarray, Transitions | float]
_EPISODES_THAT_TELL = 3


class TeamCollector(Collector[TeamPolicy, PettingZooBatch]):
    """Makes [games, T] batches. Under `groups`, each group has a single agent's keys, as [games, T, agents, ...].

    An agent's steps come first in its row, one after another, and the rest has no `weight`. What an agent is paid after
    its end goes to its last step. In a game that does so, that step is held back until the episode is over.
    """

    def __init__(self, policy: TeamPolicy, plan: RolloutPlan, placement: WorkerSpec) -> None:
        super().__init__(policy, plan, placement)
        self._sides = list(policy.spaces.sides.values())
        self._holds_back = policy.spaces.pays_the_ended
        self._cancelled: int | None = 0  # episodes so far, or None once the rewards of one have not cancelled
        self._open()

    def _make(self, made: PettingZooBatch | None) -> PettingZooBatch:
        return PettingZooBatch(self.policy, open_games(self.placement.env, self.placement.num_envs), for_training=True)

    def _begin(self, seed: int) -> None:
        self._held: dict[str, list[Entry]] = {name: [] for name in self.envs.streams}
        for number, game in enumerate(self.envs.games):
            seed_spaces(game.env.unwrapped, seed + number)
        self.envs.start(range(self.placement.num_envs), count(seed))

    def _rollout(self) -> TensorDict:
        policy, envs, everyone = self.policy, self.envs, range(self.placement.num_envs)
        opponent: dict[str, Policy] = {}
        if len(policy.pool):  # one snapshot serves a whole rollout, so that opponents act in one batch
            snapshot: Tree = policy.pool[int(noise.generator().integers(min(int(policy.snapshots), len(policy.pool))))]
            opponent = dict(zip(policy.groups, snapshot, strict=True))
        finished, self._held = self._held, {name: [] for name in policy.groups}
        self.episodes = []
        with policy.acting():
            for _ in range(self.plan.steps):
                for name, rows, transitions, steps in envs.step(everyone, explore=True, opponent=opponent):
                    finished[name].append((rows, self._with_info(transitions, steps)))
                for number in everyone:
                    for agent, reward in envs.games[number].late.items():
                        self._holds_back = True
                        if agent in envs.are_out[number]:
                            name, row = envs.row_of(number, agent)
                            finished[name].append((np.array([row]), reward))
                if over := [number for number in everyone if envs.games[number].is_over]:
                    self.episodes += map(envs.episode, over)
                    for number in over:
                        self._refuse_rivalry(envs.games[number])
                        envs.opponents[number] = self._draw_opponents()
                    envs.start(over)
        groups = {name: self._group_rollout(name, some) for name, some in finished.items()}
        return self._batch({"weight": np.ones((len(everyone), self.plan.steps), np.float32), "groups": groups})

    def _with_info(self, transitions: Transitions, steps: Sequence[AgentStep]) -> Transitions:
        if not self.plan.info_keys:
            return transitions
        return transitions._replace(info=self._info.read([each.info for each in steps]))

    def _refuse_rivalry(self, game: PettingZooAdapter) -> None:
        """Where random play was paid nothing, the first rewards of training show whether self-play was needed."""
        if self.policy.spaces.is_zero_sum is not None or self._cancelled is None or not any(game.returns.values()):
            return
        self._cancelled = self._cancelled + 1 if cancels(game.returns.values()) else None
        if (self._cancelled or 0) >= _EPISODES_THAT_TELL:
            raise UsageError(
                "Random play was paid nothing, but the first rewards of training cancel, as between rivals. Start "
                "again with self_play=True, or resume with self_play=False to go on scoring the agents together."
            )

    def _draw_opponents(self) -> frozenset[Agent]:
        rng = noise.generator()
        if not len(self.policy.pool) or rng.random() >= (self.policy.past_share or 0):
            return frozenset()
        return frozenset(self.policy.group_of).difference(self._sides[rng.integers(len(self._sides))])

    def _group_rollout(self, name: str, finished: list[Entry]) -> dict[str, Tree]:
        policy, length = self.policy.groups[name], self.plan.steps
        steps, filled = self._in_rows(name, finished)
        if found := find_non_finite(steps.reward, steps.inputs.observation, steps.next_inputs.observation):
            raise RunError(
                f"{self.placement.env} gave a NaN or infinite {found[0]} for {name}. Nothing was learned from it."
            )
        if self._holds_back:
            self._hold_back(name, steps, filled)
        steps = steps._replace(valid=np.arange(length) < filled[:, None])
        if not self.plan.is_for_replay:
            steps.truncated[:, :-1] |= ~steps.valid[:, 1:]  # a row that is cut short bootstraps, as at a time limit
        if policy.trunk.has_large_state:
            steps = steps._replace(state=steps.state[:, :: self.plan.sequence_length or length])

        def by_game(leaf: Tree) -> np.ndarray:
            return np.asarray(leaf).reshape(self.placement.num_envs, -1, *leaf.shape[1:]).swapaxes(1, 2).copy()

        needs_log_prob = self.plan.needs_log_prob and bool(filled.any())
        rollout = build_rollout(policy, steps, needs_log_prob=needs_log_prob)
        return map_tree(by_game, rollout)

    def _in_rows(self, name: str, finished: list[Entry]) -> tuple[Transitions, np.ndarray]:
        """The group's [rows, T] steps, with zeros after each row's last, and how many each row has."""
        streams = self.envs.streams[name]
        filled, places, late = np.zeros(streams.rows, int), [np.zeros(0, int)], []
        parts = [self._with_info(streams.unfinished(places[0]), [])]  # for the shapes, if no agent has appeared yet
        for rows, entry in finished:
            if isinstance(entry, Transitions):
                places.append(rows * self.plan.steps + filled[rows])
                parts.append(entry)
                filled[rows] += 1
            elif filled[rows].all():
                late.append((rows, filled[rows] - 1, entry))
        require_same_extras([each.extras for each in parts])
        place = np.concatenate(places)

        def spread(blank: np.ndarray, *others: np.ndarray) -> np.ndarray:
            whole = np.zeros((streams.rows * self.plan.steps, *blank.shape[1:]), blank.dtype)
            whole[place] = np.concatenate([blank, *[each for each in others if len(each)]])
            return whole.reshape(streams.rows, self.plan.steps, *blank.shape[1:])

        steps = map_tree(spread, *parts)
        for rows, times, reward in late:
            steps.reward[rows, times] += reward
        return steps, filled

    def _hold_back(self, name: str, steps: Transitions, filled: np.ndarray) -> None:
        """Moves the last steps of the agents that are out, and may yet be paid, to the next rollout."""
        places = [self.envs.row_of(number, agent) for number, some in enumerate(self.envs.are_out) for agent in some]
        rows = np.array(sorted(row for group, row in places if group == name and filled[row]), int)
        if len(rows):
            filled[rows] -= 1
            last = take_rows(steps, (rows, filled[rows]))
            self._held[name] = [(rows, last)]
            write_rows(steps, (rows, filled[rows]), map_tree(np.zeros_like, last))

    def state_dict(self) -> StateDict:
        envs = self.envs
        streams = {name: each.save() for name, each in envs.streams.items()}
        in_play = envs.games, envs.acting_agents, envs.opponents, envs.has_acted
        later = envs.are_out, self._held, self._holds_back, self._cancelled
        if (saved := snapshots.dumps((*in_play, streams, self._info, *later))) is None:
            return {}
        return {"pickle": as_tensor(saved), "paths": snapshots.paths_in(saved)}

    def _restore(self, state: StateDict) -> None:
        self.close()  # first, for a game that allows one instance
        try:
            saved = migrations.split_returns(unpickling.loads(state["pickle"].numpy(force=True)))[0]
        except Exception:  # whatever the environment's own classes raise
            return self._start_afresh(DOES_NOT_LOAD)
        envs, self._unproven, self._is_closed = self.envs, True, False
        envs.games, envs.acting_agents, envs.opponents, envs.has_acted, streams, self._info, *later = saved
        if later:  # format 2 lacks them
            envs.are_out, self._held, self._holds_back, self._cancelled = later
        for name, each in streams.items():
            fresh = envs.streams[name]
            fresh.load(each if later else migrations.upgrade_streams(each[0], each[1], fresh.save()))
