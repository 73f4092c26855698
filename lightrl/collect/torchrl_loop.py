"""A simulator and a policy in the forms that torchrl's collector steps."""

import itertools
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import Unbounded
from torchrl.envs import EnvBase

from lightrl.envs.spaces import MASK_KEY
from lightrl.envs.tensor_env import Seen, TensorEnv
from lightrl.fast.batches import batch_of
from lightrl.policies.base import Policy
from lightrl.policies.tensordict_module import PolicyModule


class Acting(PolicyModule):
    """Leaves the action in the policy's form, and keeps the core's state from before `every` so many steps."""

    def begin_rollout(self, every: int) -> None:
        self.states: list[torch.Tensor] = []
        self._due = itertools.cycle([True] + [False] * (every - 1))

    def forward(self, tensordict: Any) -> Any:
        policy, observation = self.module, tensordict.get("observation")
        if policy.state_size and self.state is not None and next(self._due):
            self.states.append(self.state["core"])
        observation = policy.preprocessor.own(
            observation if torch.is_tensor(observation) else dict(observation.items())
        )
        return tensordict.set("action", self.step(tensordict, observation))


class Stepping(EnvBase):
    """The simulator resets itself, so torchrl's check for ended episodes is left out.

    Attributes:
        now: what the policy is to act on next.
        reports: each step's `info`, `metrics` and `log`, whose keys may differ from step to step.
    """

    def __init__(self, envs: TensorEnv, policy: Policy, now: dict[str, Any]) -> None:
        super().__init__(batch_size=(envs.num_envs,))
        self.action_spec = Unbounded((envs.num_envs, *policy.spaces.actions.shape))
        self.envs, self.now, self.to_env = envs, now, policy.spaces.actions.on_tensors(envs.device)
        self.reports: list[tuple[dict[str, torch.Tensor], ...]] = []

    def reset(self, *_: Any, **__: Any) -> TensorDict:
        return batch_of(self.now, self.batch_size)

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        step = self.envs.step_tensors(self.to_env(tensordict.get("action")))
        done = step.terminated | step.truncated
        flags = {"terminated": step.terminated, "truncated": step.truncated, "done": done, "lost": step.lost}
        after = keyed(step.final) | flags | {"reward": step.reward, "idle": step.idle}
        self.reports.append((step.info, step.metrics, step.log))
        self.now = keyed(step.following) | {"is_init": done}
        return tensordict.set("next", batch_of(after, self.batch_size)), self.reset()

    def _reset(self, *_: Any) -> None:
        raise NotImplementedError

    _step = _set_seed = _reset


def keyed(seen: Seen) -> dict[str, Any]:
    return {"observation": seen.observation} | ({} if seen.mask is None else {MASK_KEY: seen.mask})


def make_collector(env: Stepping, policy: Acting, steps: int) -> Collector:
    quiet = {"track_traj_ids": False, "no_cuda_sync": True, "auto_register_policy_transforms": False}
    return Collector(
        env, policy, frames_per_batch=env.envs.num_envs * steps, use_buffers=False, trust_policy=True, **quiet
    )
