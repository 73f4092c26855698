"""Rollouts of several agents."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from lightrl.collect.collector import (
    DOES_NOT_LOAD,
    ArrayCollector,
    RolloutPlan,
    failed_to_go_on,
    lost_path,
    warn_of_new_episodes,
)
from lightrl.collect.episodes import Episode
from lightrl.collect.info import InfoColumns
from lightrl.collect.pettingzoo_batch import PettingZooBatch
from lightrl.collect.source import WorkerSpec
from lightrl.collect.streams import Columns
from lightrl.config import unpickling
from lightrl.envs import snapshots
from lightrl.envs.access import EnvRequest, with_change
from lightrl.envs.games import Agent, Game
from lightrl.envs.info import entries
from lightrl.envs.layers import all_layers_of, seed_spaces
from lightrl.envs.sides import cancels
from lightrl.envs.teams import open_games
from lightrl.errors import RunError, UsageError
from lightrl.fast.batches import batch_of
from lightrl.functional.sequences import STATE_PIECES, spread_states
from lightrl.policies.team import TeamPolicy
from lightrl.runtime import noise
from lightrl.storage import migrations

Entry = tuple[np.ndarray, Columns]  # rows, and their next steps
_LATE = ("late",)  # the only key of an entry that adds rewards to the rows' latest steps
_REWARD = ("next", "reward")
_EPISODES_THAT_TELL = 3


class TeamCollector:
    """Makes [games, T] batches. Under `groups`, each group has a single agent's keys, as [games, T, agents, ...].

    An agent's steps come first in its row, one after another, and the rest has no `weight`. What an agent is paid after
    its end goes to its last step. In a game that does so, that step is held back until the episode is over.
    """

    logged = ArrayCollector.logged

    def __init__(self, policy: TeamPolicy, plan: RolloutPlan, placement: WorkerSpec) -> None:
        self.policy, self.plan, self.placement, self.version = policy, plan, placement, 0
        self.episodes: list[Episode] = []
        self._sides = list(policy.spaces.sides.values())
        self._info = InfoColumns(plan.info_keys)
        self._unproven = False  # whether its games came out of a checkpoint, and have not yet been stepped
        self._holds_back = policy.spaces.pays_the_ended
        self._cancelled: int | None = 0  # episodes so far, or None once the rewards of one have not cancelled
        self._open()

    def _open(self) -> None:
        placement = self.placement
        self.table = PettingZooBatch(self.policy, open_games(placement.env, placement.num_envs), for_training=True)
        self._held: dict[str, list[Entry]] = {name: [] for name in self.table.streams}
        seeds = range(placement.env_seed, placement.env_seed + placement.num_envs)
        try:
            for change in placement.changes:
                self.ask(change)
            for game, seed in zip(self.table.games, seeds, strict=True):
                seed_spaces(game.env.unwrapped, seed)
            self.table.start(range(placement.num_envs), seeds)
        except BaseException:
            self.close()
            raise

    def ask(self, request: EnvRequest) -> list[Any]:
        answers = request.apply([all_layers_of(game.env) for game in self.table.games])
        if request.lasts:
            self.placement = replace(self.placement, changes=with_change(self.placement.changes, request))
        return answers

    def rollout(self) -> TensorDict:
        if self._unproven:
            self._unproven = False
            try:
                return self._rollout()
            except Exception as error:  # they may have held on to a process or a port that is gone
                self._start_afresh(failed_to_go_on(error))
        return self._rollout()

    def _start_afresh(self, reason: str) -> None:
        warn_of_new_episodes(reason)
        with suppress(Exception):
            self.close()
        self._open()

    def _rollout(self) -> TensorDict:
        policy, table, everyone = self.policy, self.table, range(self.placement.num_envs)
        rival: dict[str, Any] = {}
        if len(policy.pool):  # one snapshot serves a whole rollout, so that rivals act in one batch
            snapshot: Any = policy.pool[int(noise.generator().integers(min(int(policy.snapshots), len(policy.pool))))]
            rival = dict(zip(policy.groups, snapshot, strict=True))
        finished, self._held = self._held, {name: [] for name in policy.groups}
        self.episodes = []
        with policy.acting():
            for _ in range(self.plan.steps):
                for name, rows, steps, sightings in table.step(everyone, explore=True, rival=rival):
                    for key, values in entries([each.info for each in sightings], self.plan.info_keys).items():
                        steps["next", "info", key] = self._info.stack(key, [values], len(rows))[:, 0]
                    finished[name].append((rows, steps))
                for number in everyone:
                    for agent, reward in table.games[number].late.items():
                        self._holds_back = True
                        if agent in table.are_out[number]:
                            name, row = table.row_of(number, agent)
                            finished[name].append((np.array([row]), {_LATE: np.array([reward])}))
                if over := [number for number in everyone if table.games[number].is_over]:
                    self.episodes += map(table.episode, over)
                    for number in over:
                        self._refuse_rivalry(table.games[number])
                        table.rivals[number] = self._draw_rivals()
                    table.start(over)
        self._info.report_unseen(self.plan.steps, has_had_its_chance=bool(self.episodes))
        shape = len(everyone), self.plan.steps
        origin = {
            "traj_ids": np.arange(shape[0])[:, None].repeat(shape[1], 1) + self.placement.first_env,
            "policy_version": np.full(shape, self.version),
        }
        groups = {name: self._assemble(name, some) for name, some in finished.items()}
        return batch_of({"weight": np.ones(shape, np.float32), "collector": origin, "groups": groups}, shape)

    def _refuse_rivalry(self, game: Game) -> None:
        """Where random play was paid nothing, the first rewards of training show whether self-play was needed."""
        if self.policy.spaces.is_zero_sum is not None or self._cancelled is None or not any(game.returns.values()):
            return
        self._cancelled = self._cancelled + 1 if cancels(game.returns.values()) else None
        if (self._cancelled or 0) >= _EPISODES_THAT_TELL:
            raise UsageError(
                "Random play was paid nothing, but the first rewards of training cancel, as between rivals. Start "
                "again with self_play=True, or resume with self_play=False to go on scoring the agents together."
            )

    def _draw_rivals(self) -> frozenset[Agent]:
        rng = noise.generator()
        if not len(self.policy.pool) or rng.random() >= (self.policy.past_share or 0):
            return frozenset()
        return frozenset(self.policy.group_of).difference(self._sides[rng.integers(len(self._sides))])

    def _assemble(self, name: str, finished: list[Entry]) -> dict[str, Any]:
        policy, count, length = self.policy.groups[name], self.table.streams[name].rows, self.plan.steps
        batch = {
            key: np.zeros((count, length, *each.shape[1:]), each.dtype) for key, each in self._layout(name).items()
        }
        filled = np.zeros(count, int)
        for rows, steps in finished:
            if _LATE in steps:
                if filled[rows].all():
                    batch[_REWARD][rows, filled[rows] - 1] += steps[_LATE]
                continue
            places = rows, filled[rows]
            for key, values in steps.items():
                if key in batch and len(rows):
                    batch[key][places] = values
            filled[rows] += 1
        for key, values in batch.items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                what = " ".join(key).removeprefix("next ").strip()
                raise RunError(
                    f"{self.placement.env} gave a NaN or infinite {what} for {name}. Nothing was learned from it."
                )
        if self._holds_back:
            self._hold_back(name, batch, filled)
        is_real = np.arange(length) < filled[:, None]
        batch["weight",], terminated = is_real.astype(np.float32), batch["next", "terminated"]
        ended = terminated | batch["next", "truncated"]
        terminated |= ~is_real
        if not self.plan.is_for_replay:
            ended[:, :-1] |= ~is_real[:, 1:]  # a row that is cut short bootstraps, as at a time limit
        batch["next", "done"], batch["next", "truncated"] = ended | terminated, ended & ~terminated
        if policy.trunk.has_large_state:
            every, _ = self.plan.sequence_length or length, batch.pop(("next", "state"))
            batch[STATE_PIECES,] = spread_states(torch.from_numpy(batch.pop(("state",))[:, ::every]), every).numpy()
        tree: dict[str, Any] = {}
        for key, values in batch.items():
            *path, last = filter(None, key)  # a lone observation has no name
            branch = tree
            for part in path:
                branch = branch.setdefault(part, {})
            branch[last] = values.reshape(self.placement.num_envs, -1, *values.shape[1:]).swapaxes(1, 2).copy()
        return tree

    def _hold_back(self, name: str, batch: Columns, filled: np.ndarray) -> None:
        """Moves the last steps of the agents that are out, and may yet be paid, to the next rollout."""
        places = [self.table.row_of(number, agent) for number, some in enumerate(self.table.are_out) for agent in some]
        rows = np.array(sorted(row for group, row in places if group == name and filled[row]), int)
        filled[rows] -= 1
        self._held[name] = [(rows, {key: values[rows, filled[rows]] for key, values in batch.items()})]
        for values in batch.values():
            values[rows, filled[rows]] = 0

    def _layout(self, name: str) -> Columns:
        """A step of the group, made up, since none of its agents may have appeared yet."""
        policy = self.policy.groups[name]
        preprocessor, spaces = policy.preprocessor, policy.spaces
        leaves = preprocessor.history.leaves | preprocessor.privileged.leaves
        seen: Columns = {("observation", key): np.zeros((1, *(s.shape or ())), s.dtype) for key, s in leaves.items()}
        seen["is_init",] = flag = np.zeros(1, bool)
        if spaces.masked:
            seen["action_mask",] = np.zeros((1, spaces.actions.options), bool)
        if preprocessor.is_recurrent:
            seen["feedback",] = np.zeros((1, preprocessor.feedback_size), np.float32)
            seen["state",] = np.zeros((1, policy.state_size), np.float32)
        number = np.zeros(1, np.float32)
        after = seen | {("reward",): number, ("terminated",): flag, ("truncated",): flag}
        after |= {("info", key): self._info.stack(key, [[None]], 1)[:, 0] for key in self.plan.info_keys}
        action = np.zeros((1, *spaces.actions.shape), np.float32 if spaces.actions.floats else np.int64)
        own = {("action",): action, ("action_log_prob",): number} | seen | self.table.streams[name].now
        return own | {("next", *key): each for key, each in after.items()}

    def state_dict(self) -> dict[str, Any]:
        """Empty if the environments cannot be captured."""
        table = self.table
        streams = {name: each.save() for name, each in table.streams.items()}
        at_table = table.games, table.movers, table.rivals, table.has_acted
        later = table.are_out, self._held, self._holds_back, self._cancelled
        if (saved := snapshots.dumps((*at_table, streams, self._info, *later))) is None:
            return {}
        return {"pickle": torch.frombuffer(bytearray(saved), dtype=torch.uint8), "paths": snapshots.paths_in(saved)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the saved games cannot be used, it warns and keeps new ones."""
        if reason := lost_path(state):
            return warn_of_new_episodes(reason)
        self.close()  # first, for a game that allows one instance
        try:
            saved = migrations.split_returns(unpickling.loads(state["pickle"].numpy(force=True)))[0]
        except Exception:  # whatever the environment's own classes raise
            return self._start_afresh(DOES_NOT_LOAD)
        table, self._unproven = self.table, True
        table.games, table.movers, table.rivals, table.has_acted, streams, self._info, *later = saved
        if later:  # format 2 lacks them
            table.are_out, self._held, self._holds_back, self._cancelled = later
        for name, each in streams.items():
            table.streams[name].load(*each)

    def close(self) -> None:
        self.table.close()
