"""A policy in the form that torchrl's collectors and `EnvBase.rollout` call."""

import torch
from lightning_utilities import apply_to_collection
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor

from lightrl.envs.spaces import MASK_KEY, Tree
from lightrl.errors import UsageError
from lightrl.networks.modes import eval_mode
from lightrl.policies.base import Policy, State, StepInput


class PolicyModule(TensorDictModule):
    """Reads the observation's keys and any `action_mask`, and writes `action` in the environment's own units.

    A policy with memory keeps its state here, and also needs `is_init`, which torchrl's `InitTracker` gives.

    Args:
        policy: such as `load_policy` returns.
        explore: act as in training, and also write the policy's extras.
    """

    def __init__(self, policy: Policy, explore: bool = False) -> None:
        codec = policy.spaces.observations
        keys = {name: tuple(map(str, path)) or "observation" for name, path in codec.paths.items()}
        super().__init__(
            policy, [*keys.values(), MASK_KEY] if policy.spaces.masked else list(keys.values()), ["action"]
        )
        self.leaf_keys, self.explore = keys, explore
        self.state: State | None = None
        self.__dict__["_last"] = None

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        policy, rows = self.module, tensordict.batch_size.numel()
        codec, leaves = policy.spaces.observations, {}
        for name, space in codec.leaves.items():
            leaf = tensordict[self.leaf_keys[name]].reshape(rows, *space.shape).to(getattr(torch, space.dtype.name))
            leaves[name] = leaf - leaf.new_tensor(codec.starts[name]) if name in codec.starts else leaf
        with policy.acting() if self.explore else eval_mode(policy), torch.no_grad():
            action = self.step(tensordict, leaves.get("", leaves))
        action = policy.spaces.actions.on_tensors(action.device)(action)
        shape = tensordict.batch_size
        return tensordict.set(
            "action", apply_to_collection(action, Tensor, lambda a: a.reshape((*shape, *a.shape[1:])))
        )

    def step(self, tensordict: TensorDictBase, observation: Tree) -> Tensor:
        """The action in the policy's form."""
        policy, rows = self.module, tensordict.batch_size.numel()
        if self.state is None or len(self.state["core"]) != rows:
            self.state, self.__dict__["_last"] = policy.initial_state(rows), None
        reward = torch.zeros(rows, device=self.state["core"].device)
        if (is_init := tensordict.get("is_init", None)) is None:
            if policy.state_size or policy.preprocessor.kept:
                raise UsageError("A policy with memory needs the key is_init. Give the environment an InitTracker.")
            is_init = reward != 0
        if self._last is not None:  # an environment writes its answer into what it was given
            reward = self._last.get(("next", "reward"), reward).reshape(rows).float()
        mask = tensordict[MASK_KEY].reshape(rows, -1).bool() if policy.spaces.masked else None
        inputs = StepInput(observation, is_init.reshape(rows), reward, mask)
        action, extras, self.state = policy.step(inputs, self.state, self.explore)
        for name, values in extras.items() if self.explore else ():
            tensordict.set(name, values.reshape((*tensordict.batch_size, *values.shape[1:])).clone())
        self.__dict__["_last"] = tensordict
        return action
