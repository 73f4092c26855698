"""The part of an agent that acts. A policy of your own derives from one of these, and defines `choose`."""

from lightrl.policies.base import Policy, StepInput
from lightrl.policies.heads import BoundedPolicy, DeterministicPolicy, SquashedPolicy, StochasticPolicy
from lightrl.policies.q import QPolicy
from lightrl.policies.team import TeamPolicy
from lightrl.policies.tensordict_module import PolicyModule

__all__ = [
    "BoundedPolicy",
    "DeterministicPolicy",
    "Policy",
    "PolicyModule",
    "QPolicy",
    "SquashedPolicy",
    "StepInput",
    "StochasticPolicy",
    "TeamPolicy",
]
