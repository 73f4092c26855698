"""Turns an on-policy method into one for several agents: a learner for each group, and self-play."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Unpack

from tensordict import TensorDict
from torch import nn

from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.grouping import Groups, check_groups, group_agents
from lightrl.algorithms.on_policy import OnPolicy
from lightrl.algorithms.settings import PPOSettings
from lightrl.collect.matches import Opponent, evaluate_team
from lightrl.collect.source import Setup
from lightrl.config import checks, user_code
from lightrl.envs.spaces import Spaces
from lightrl.envs.teams import TeamSpaces, survey
from lightrl.errors import UsageError
from lightrl.networks.modes import FrozenParts
from lightrl.policies.team import TeamPolicy
from lightrl.runtime import text
from lightrl.runtime.seeding import borrowed_globals

_LENT = ("clock", "updater", "_records", "_trainer", "_current_fx_name")


class MultiAgent(OnPolicy):
    """Each group of agents has a learner in `members`: another instance of this class, built for one agent's spaces.

    So a subclass's `build`, `loss` and `update` are written as for a single agent, and are called for each group.

    Args:
        groups: "shared" gives agents with equal spaces one policy, and "separate" each agent its own. A dict from
            names to lists of agents says which share; any others then share by their spaces.
        self_play: also train against past snapshots, and evaluate against `eval_opponent`. "auto" does so for a game
            whose returns cancel out in a few episodes of random play.
        pool_size: the snapshots that self-play keeps. They are taken at equal steps of the budget.
        past_share: the share of training episodes in which one side meets a snapshot. In the rest, all sides learn.
        eval_opponent: a function from an agent, its observation and its action mask or None to its action. The default
            plays at random.
    """

    capabilities = Capabilities(
        refuses={
            "learners": "{name}'s batches differ in size from learner to learner. Set learners to 1, and use workers.",
            "compile": "{name}'s batches change in size as agents come and go. Leave out compile.",
        }
    )
    policy: Any
    spaces: Any

    def __init__(
        self,
        *,
        groups: Groups = "shared",
        self_play: bool | Literal["auto"] = "auto",
        pool_size: int = 10,
        past_share: float = 0.5,
        eval_opponent: Opponent | str | None = None,
        **settings: Unpack[PPOSettings],
    ) -> None:
        super().__init__(**settings)  # type: ignore[misc]
        self.groups = check_groups(groups)
        self.self_play = self_play if self_play == "auto" else checks.flag("self_play", self_play)
        self.pool_size, self.past_share = (
            checks.whole("pool_size", pool_size),
            checks.fraction("past_share", past_share),
        )
        if eval_opponent is not None:
            checks.maker("eval_opponent", eval_opponent, "an agent, its observation and its action mask")
        self.eval_opponent: Any = eval_opponent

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
        agents, self.members = group_agents(self.groups, spaces), dict[str, Any]()
        for name, some in agents.items():
            member = self.members[name] = self.replace()
            member.spaces = member._as_read(self.member_spaces(member, spaces.agents[some[0]], spaces))
            member.architecture.require_memory(member.spaces)
            member.build(member.spaces)
            member._build_additions()
        competes = spaces.is_zero_sum if self.self_play == "auto" else self.self_play
        if competes and len(spaces.sides) < 2:
            raise UsageError("self_play needs two agents or more. Leave it out.")
        policies = {name: member.policy for name, member in self.members.items()}
        self.policy = TeamPolicy(spaces, agents, policies, *(self.pool_size, self.past_share) * competes)  # type: ignore[arg-type]
        self._additions, self._has_bonus = None, False  # each member has its own
        self.learners = nn.ModuleList(self.members.values())
        self.critic = nn.ModuleList(member.critic for member in self.members.values())
        self.spaces, self.frozen_as_built = spaces, FrozenParts.of(self)

    def training_step(self, batch: TensorDict, batch_idx: int) -> None:
        for name, member in self.members.items():
            group = batch["groups", name]
            rows = [group["weight"].shape[0] * group["weight"].shape[2], batch.shape[1]]
            own = group.apply(lambda leaf: leaf.transpose(1, 2).flatten(0, 1), batch_size=rows)
            if own["weight"].any():
                with self._lent_to(member):
                    member.update(own)
        if len(self.policy.pool) and self.clock.crossed(
            -(-self.clock.budget // self.pool_size), self.clock.frames - batch.numel()
        ):
            self.policy.take_snapshot()

    @contextmanager
    def _lent_to(self, member: Any) -> Iterator[None]:
        """One optimiser serves all members. A step moves only the parameters that its loss has used."""
        own = {name: vars(member)[name] for name in _LENT}
        vars(member).update({name: vars(self)[name] for name in _LENT})
        try:
            yield
        finally:
            vars(member).update(own)

    def shuffled(self, rollout: TensorDict, batch_size: int, sequence_length: int, epochs: int) -> Iterator[TensorDict]:
        sequences = rollout.reshape(-1, sequence_length)
        present = sequences[sequences["weight"].any(1)]
        parts = -(-present.numel() // batch_size)  # of equal size, or the last might be a few steps
        return super().shuffled(present, -(-len(present) // parts) * sequence_length, sequence_length, epochs)

    def evaluate(self, env: Any, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> dict[str, Any]:
        return evaluate_team(
            self.policy, env, episodes, seed, greedy=greedy, max_steps=max_steps, opponent=self.eval_opponent
        )

    def score(self, results: dict[str, Any]) -> float:
        return super().score(results) if self.policy.past_share is None else results["wins_less_losses"]

    # What the Engine asks.

    @classmethod
    def unsupported_reason(cls, spaces: Any) -> str | None:
        return None if isinstance(spaces, TeamSpaces) else "needs a PettingZoo environment."

    def infer_spaces(self, env: Any) -> tuple[TeamSpaces, None]:
        with borrowed_globals(0):
            return survey(env), None

    def spaces_from_plain(self, plain: dict[str, Any]) -> TeamSpaces:
        return TeamSpaces.from_plain(plain)

    def begin_run(self, setup: Setup) -> list[str]:
        shares = (f"{name} ({text.plural(len(some), 'agent')})" for name, some in self.policy.agents.items())
        notices = [f"There is a policy for each of: {', '.join(shares)}."]
        for member in self.members.values():
            member.architecture.require_memory(member.spaces, setup.num_envs * self.rollout_steps)
            notices += member.architecture.notices(member.spaces, is_atari=False)
        if self.policy.past_share is not None:
            rival = "random play" if self.eval_opponent is None else "eval_opponent"
            notices.append(f"Self-play is on, so evaluation is against {rival}, on each side in turn.")
        return list(dict.fromkeys(notices)) + self._optimization.try_out()

    def idle_settings(self) -> dict[str, str]:
        first, *others = (super(MultiAgent, member).idle_settings() for member in self.members.values())
        idle = {name: reason for name, reason in first.items() if all(name in each for each in others)}
        unused = ("pool_size", "past_share", "eval_opponent") if self.policy.past_share is None else ()
        return idle | dict.fromkeys(unused, "without self-play")

    @classmethod
    def fixed_at_start(cls, settings: dict[str, Any]) -> dict[str, Any]:
        own = {name: settings.get(name) for name in ("self_play", "pool_size")}
        return super().fixed_at_start(settings) | own | {"groups": check_groups(settings.get("groups", "shared"))}

    @classmethod
    def _load_named(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return user_code.load_parts(super()._load_named(settings), ("eval_opponent",))
