"""Turns a method into one for several agents: a learner for each group, and self-play."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from gymnasium import Space
from tensordict import TensorDict
from torch import nn

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.grouping import Groups, check_groups, check_sides, choose_sides, group_agents
from lightrl.algorithms.impala import IMPALA
from lightrl.algorithms.off_policy import OffPolicy
from lightrl.algorithms.on_policy import OnPolicy
from lightrl.algorithms.problems import Problem
from lightrl.aliases import Results, Settings
from lightrl.collect.matches import evaluate_team
from lightrl.collect.rollouts import rollout_source
from lightrl.collect.source import Setup, Source
from lightrl.config import checks, user_code
from lightrl.config.fields import has_settings, setting
from lightrl.distributed import collectives
from lightrl.envs.factory import Env, Task
from lightrl.envs.games import Agent
from lightrl.envs.spaces import Spaces
from lightrl.envs.teams import TeamSpaces, infer_spaces, listed
from lightrl.errors import UsageError
from lightrl.networks.modes import FrozenParts
from lightrl.optim.optimizers import optimizers_in
from lightrl.policies.team import Opponent, TeamPolicy
from lightrl.replay.teams import TeamReplay
from lightrl.runtime import text
from lightrl.runtime.seeding import fork_rng
from lightrl.storage.checkpoint import Checkpoint

_LENT = ("clock", "updater", "_records", "_trainer", "_current_fx_name", "_first_given", "starts_trained")
_LARGEST_POOL = 10_000
_BYTES_TO_TRAIN = 16  # a weight, with its gradient and Adam's moments
_FOR_ONE_AGENT = {
    "hindsight": "an agent's reward does not follow from its own goal alone",
    "demonstrations": "a data set holds the steps of a single agent",
}


class _UpdateCount(nn.Module):
    """A group's own, by which its target networks and its actor take their turns."""

    taken = 0

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.taken)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.taken = int(state)


class _Game(Problem):
    def infer_spaces(self, task: Env, eval_task: Task | None = None) -> tuple[TeamSpaces, None]:
        """Only a new method weighs the evidence. One that has been built keeps what it found."""
        team = self.algorithm
        with fork_rng(0):
            spaces = infer_spaces(task, plays=team.spaces is None)
        if spaces.payoffs is None:
            return spaces, None
        competes, sides = choose_sides(spaces.payoffs, team.self_play, team.sides)
        if team.eval_opponent is not None and not competes:
            raise UsageError("eval_opponent needs self-play, which is off here. Leave it out, or set self_play=True.")
        return replace(spaces, is_zero_sum=competes, sides=sides, payoffs=None), None

    def stored_spaces(self, checkpoint: Checkpoint) -> TeamSpaces:
        had_self_play = any(name.startswith("policy.pool.") for name in checkpoint.weights)
        if self.algorithm.self_play not in ("auto", had_self_play):
            raise UsageError(
                f"self_play cannot change on resuming: the run's is {had_self_play}. Start a new run for that."
            )
        return TeamSpaces.from_plain(checkpoint.spaces)

    def score(self, results: Results) -> float:
        return results["return_mean" if self.algorithm.policy.past_share is None else "wins_less_losses"]


@has_settings
class MultiAgent(Algorithm):
    """Comes before a method among a class's bases, as in `class IDQN(MultiAgent, DQN)`, to train several agents.

    Each group of agents has a learner in `members`: another instance of the class, built for one agent's spaces.
    So a subclass's `build`, `loss` and `update` are written as for a single agent, and are called for each group.

    Args:
        groups: "shared" gives agents with equal spaces one policy, and "separate" each agent its own. A dict from
            names to lists of agents says which share; any others then share by their spaces.
        self_play: also train against past snapshots, and evaluate against `eval_opponent`. "auto" does so for a game
            whose rewards under random play are not 0 and cancel, or if `sides` has two or more.
        sides: which agents play together, as a dict from names to lists of agents. By default they are those that
            random play always pays alike.
        pool_size: the snapshots that self-play keeps. They are taken at equal steps of the budget.
        past_share: the share of training episodes in which one side meets a snapshot. In the rest, all sides learn.
        eval_opponent: a function from an agent, its observation and its action mask or None to its action. The default
            plays at random.
    """

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        cls.capabilities = replace(cls.capabilities, is_team=True)

    groups: Groups = setting("shared", check_groups, fixed=True)
    self_play: bool | Literal["auto"] = setting("auto", checks.auto_or, checks.flag)
    sides: Mapping[str, Sequence[Agent]] | None = setting(None, check_sides, fixed=True)
    pool_size: int = setting(10, checks.whole, 1, _LARGEST_POOL, fixed=True)
    past_share: float = setting(0.5, checks.fraction)
    eval_opponent: Opponent | str | None = setting(None, checks.maker, "an agent, its observation and its action mask")

    if TYPE_CHECKING:  # it also takes those of whichever method comes after it

        def __init__(self, **settings: Any) -> None: ...

    def _set_up(self) -> None:
        self.spaces: Any
        self._refuse_misfit_method()
        if self.sides is not None and self.self_play not in ("auto", len(self.sides) > 1):
            raise UsageError(
                f"self_play={self.self_play} contradicts sides, which has {text.plural(len(self.sides), 'side')}. "
                "Self-play is between two or more. Leave out one of the settings."
            )

    def _refuse_misfit_method(self) -> None:
        name = type(self).__name__
        bases = type(self).__mro__
        later = set(bases[bases.index(MultiAgent) :])
        if not later & {OnPolicy, OffPolicy} or IMPALA in later or self.capabilities.is_offline:
            raise UsageError(
                f"{name} needs a method after MultiAgent among its bases: PPO, A2C, VPG, PQN, or one that learns from "
                "replay as DQN and SAC do."
            )
        for key, reason in _FOR_ONE_AGENT.items():
            if self.settings.get(key):
                raise UsageError(f"{name} is a team, and {reason}. Leave out {key}.")
        if isinstance(self, OffPolicy) and self.updates_per_frame is None:
            raise UsageError("The first group would take all the spare time. Give updates_per_frame a number.")

    def member_spaces(self, member: Any, own: Spaces, team: TeamSpaces) -> Spaces:
        """What a group's learner is built for, given the spaces of its agents."""
        return own

    def ensure_built(self, spaces: Any) -> None:
        if self.spaces is not None:
            if difference := self.spaces.difference(spaces):
                raise UsageError(
                    f"This {type(self).__name__} was built for other spaces: {difference}. Make a new one."
                )
            return
        if self.self_play != "auto":
            spaces = replace(spaces, is_zero_sum=self.self_play)
        agents, self.members = group_agents(self.groups, spaces), dict[str, Any]()
        for name, some in agents.items():
            self.members[name] = self._make_member(spaces.agents[some[0]], spaces, len(agents))
        policies = {name: member.policy for name, member in self.members.items()}
        if spaces.is_zero_sum:
            size = sum(each.nbytes for policy in policies.values() for each in policy.state_dict().values())
            checks.fits_in_memory("The snapshots of self-play", self.pool_size * size, "Lower pool_size.")
            self.policy: Any = TeamPolicy(spaces, agents, policies, self.pool_size, self.past_share)
        else:
            self.policy = TeamPolicy(spaces, agents, policies)
        self.policy.opponent = self.eval_opponent
        self.learners = nn.ModuleList(self.members.values())
        if all(hasattr(member, "critic") for member in self.learners):
            self.critic: Any = nn.ModuleList(member.critic for member in self.members.values())
        self.spaces, self.frozen_as_built = spaces, FrozenParts.of(self)

    def _make_member(self, own: Spaces, team: TeamSpaces, groups: int) -> "MultiAgent":
        member: Any = self.replace()
        spaces = member.spaces = member._as_read(self.member_spaces(member, own, team))
        if reason := self.capabilities.why_not_actions(spaces):
            raise UsageError(f"{type(self).__name__} {reason} IPPO and MAPPO take any actions.")
        member.architecture.require_memory(spaces)
        first_layer = _privileged_bytes(spaces) // 4 * (*member.hidden, 1)[0]
        remedy = "Let more agents share a policy, or lower hidden. IPPO's critics are smaller than MAPPO's."
        checks.fits_in_memory(
            f"The critics of {text.plural(groups, 'group')}", _BYTES_TO_TRAIN * groups * first_layer, remedy
        )
        member.architecture.settle_activation(spaces)
        member._build(spaces)
        if isinstance(member, OffPolicy):
            member.update_count = _UpdateCount()
            for core in (each for each in member.modules() if getattr(each, "has_large_state", False)):
                vars(core)["has_large_state"] = False  # an agent's steps do not come in whole sequences
        weights = sum(each.numel() for each in member.parameters())
        checks.fits_in_memory(
            f"The networks of {text.plural(groups, 'group')}", _BYTES_TO_TRAIN * groups * weights, remedy
        )
        return member

    def configure_optimizers(self) -> Any:
        """Each serves all members. A step moves only the parameters that its loss has used."""
        if "members" not in vars(self) or isinstance(self, OnPolicy):
            return super().configure_optimizers()
        first, *others = (optimizers_in(member.configure_optimizers()) for member in self.members.values())
        for optimizers in others:
            for joint, own in zip(first, optimizers, strict=True):
                for group in own.param_groups:
                    joint.add_param_group(group)
        return first

    def training_step(self, batch: TensorDict, batch_idx: int) -> None:
        for name, member in self.members.items():
            group = batch["groups", name]
            rows = [group["weight"].shape[0] * group["weight"].shape[2], batch.shape[1]]
            own = group.apply(lambda leaf: leaf.transpose(1, 2).flatten(0, 1), batch_size=rows)
            agents = torch.arange(group["weight"].shape[2], device=own["weight"].device)
            streams = batch["collector", "traj_ids"][:, :1] * len(agents) + agents
            own["collector", "traj_ids"] = streams.reshape(-1, 1).expand(rows)
            if isinstance(member, OffPolicy):
                self._update_from_replay(member, own)
            elif any(collectives.gather(bool(own["weight"].any()))):
                with self._lent_to(member):
                    member.update(own)
        before = self.clock.frames - batch.numel() * collectives.world_size
        if len(self.policy.pool) and self.clock.crossed(math.ceil(self.clock.budget / self.pool_size), before):
            self.policy.take_snapshot()

    def _update_from_replay(self, member: Any, rollout: TensorDict) -> None:
        of_others = self.clock.updates - member.update_count.taken
        self.clock.updates -= of_others
        try:
            with self._lent_to(member):
                member.update(rollout)
        finally:
            member.update_count.taken = self.clock.updates
            self.clock.updates += of_others

    @contextmanager
    def _lent_to(self, member: Any) -> Iterator[None]:
        """Gives it the team's part in the run."""
        own = {name: getattr(member, name) for name in _LENT}
        vars(member).update({name: getattr(self, name) for name in _LENT})
        try:
            yield
        finally:
            vars(member).update(own)

    def shuffled(self, rollout: TensorDict, batch_size: int, sequence_length: int, epochs: int) -> Iterator[TensorDict]:
        sequences = rollout.reshape(-1, sequence_length)
        present = sequences[sequences["weight"].any(1)]
        most = max(collectives.gather(len(present)))  # several learners must take the same number of steps
        if len(present) < most:
            present = _padded(present if len(present) else sequences, most)
        parts = math.ceil(present.numel() / batch_size)  # of equal size, or the last might be a few steps
        size = math.ceil(len(present) / parts) * sequence_length
        minibatches = super().shuffled(present, size, sequence_length, epochs)  # type: ignore[misc]
        if self.updater.graphs is None:
            return minibatches
        rows = min(math.ceil(batch_size / sequence_length), len(sequences))  # a graph takes one size
        return (_padded(each, rows) for each in minibatches)

    def evaluate(self, env: Env, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> Results:
        self.policy.opponent = self.eval_opponent
        return evaluate_team(self.policy, env, episodes, seed, greedy=greedy, max_steps=max_steps)

    # What the Engine asks.

    @property
    def problem(self) -> Problem:
        return _Game(self)

    def make_source(self, setup: Setup) -> Source:
        policy = self.policy
        if setup.workers:  # they have no use for the opponent, which may not pickle
            policy = copy.copy(policy)
            policy.opponent = None
        return rollout_source(policy, self.rollout_plan(), setup)

    def begin_run(self, setup: Setup) -> list[str]:
        shares = (f"{name} ({text.plural(len(some), 'agent')})" for name, some in self.policy.agents.items())
        notices = [f"There is a policy for each of: {', '.join(shares)}."]
        self._require_memory(setup.num_envs * self.rollout_steps)
        for name, member in self.members.items():
            rows = setup.num_envs * len(self.policy.agents[name])
            with self._lent_to(member):
                notices += super(MultiAgent, member).begin_run(replace(setup, num_envs=rows))
            if isinstance(member, OffPolicy):
                member.replay.drops_padding = True
        return list(dict.fromkeys(notices + self._describe_play()))

    def expected_updates(self, setup: Setup) -> float:
        return 0  # each group's graph takes as long to build, so only compile=True compiles

    def saved_replay(self) -> TeamReplay | None:
        return TeamReplay([each.replay for each in self.members.values()]) if isinstance(self, OffPolicy) else None

    def _require_memory(self, frames: int) -> None:
        """A rollout has a row for each agent, with what it saw before and after each step, and is copied once."""
        size = 0
        for name, member in self.members.items():
            policy = member.policy
            seen = _bytes_of(policy.preprocessor.history.leaves) + _privileged_bytes(member.spaces)
            step = seen + member.spaces.actions.size + 4 * policy.state_size + 20
            size += 4 * frames * len(self.policy.agents[name]) * step
        remedy = "Lower num_envs or rollout_steps."
        if any(member.spaces.privileged for member in self.members.values()):
            remedy += " MAPPO keeps the state for each agent, so a smaller state() or IPPO needs less."
        what = f"A batch of {frames:,} frames of {text.plural(len(self.policy.group_of), 'agent')}"
        checks.fits_in_memory(what, size, remedy)

    def _describe_play(self) -> list[str]:
        if self.spaces.is_zero_sum:
            opponent = "random play" if self.eval_opponent is None else "eval_opponent"
            sides = [name if len(some) == 1 else f"{name} ({listed(some)})" for name, some in self.spaces.sides.items()]
            return [f"Self-play is on, so evaluation is against {opponent}, on each side in turn: {listed(sides)}."]
        if self.self_play != "auto" or self.sides is not None or len(self.spaces.agents) == 1:
            return []
        found = "was paid nothing" if self.spaces.is_zero_sum is None else "earned rewards that do not cancel"
        return [f"Random play {found}, so the agents are scored together. If they compete, set self_play=True."]

    def unused_settings(self) -> dict[str, str]:
        first, *others = (super(MultiAgent, member).unused_settings() for member in self.members.values())
        idle = {name: reason for name, reason in first.items() if all(name in each for each in others)}
        unused = ("pool_size", "past_share", "eval_opponent") if self.policy.past_share is None else ()
        return idle | dict.fromkeys(unused, "without self-play")

    @classmethod
    def _load_named(cls, settings: Settings) -> Settings:
        return user_code.load_parts(super()._load_named(settings), ("eval_opponent",))


def _padded(batch: TensorDict, rows: int) -> TensorDict:
    """Filled up with repeats that have no weight."""
    places = torch.arange(rows, device=batch["weight"].device)
    filled = batch[places % len(batch)]
    filled["weight"] = filled["weight"] * (places < len(batch)).unsqueeze(-1)
    return filled


def _bytes_of(leaves: Mapping[str, Space]) -> int:
    return sum(math.prod(leaf.shape or ()) * np.dtype(leaf.dtype).itemsize for leaf in leaves.values())


def _privileged_bytes(spaces: Spaces) -> int:
    return _bytes_of(spaces.privileged.leaves) if spaces.privileged else 0
