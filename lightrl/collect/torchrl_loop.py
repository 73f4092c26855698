"""A policy at work in a torchrl environment, which torchrl's own collector steps."""

import weakref

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector

from lightrl.envs.spaces import MASK_KEY
from lightrl.envs.tensor_env import Report, TensorEnv
from lightrl.fast.batches import batch_of
from lightrl.policies.base import Extras, Policy
from lightrl.policies.tensordict_module import PolicyModule


class RecordingModule(PolicyModule):
    """Writes only the action into the environment's tensordict, whose keys are not ours to choose, and keeps the rest.

    Attributes:
        is_init: true where the next step starts an episode.
        choices: for each step of this rollout, `is_init`, the `action` in the policy's form, and its extras.
        states: the core's, from before every so many of those steps.
        reports: of each step.
    """

    def __init__(self, policy: Policy, envs: TensorEnv) -> None:
        super().__init__(policy, explore=True)
        self.envs, self.to_env = envs, policy.spaces.actions.on_tensors(envs.device)
        self.is_init = torch.ones(envs.num_envs, dtype=torch.bool, device=envs.device)

    def begin_rollout(self, steps_between_states: int) -> None:
        self.steps_between_states = steps_between_states
        self.choices: list[tuple[Tensor, Tensor, Extras]] = []
        self.states: list[Tensor] = []
        self.reports: list[Report] = []

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        policy, (observation, mask) = self.module, self.envs.observe(tensordict)
        if self.choices:
            self.finish_step()
        if policy.state_size and self.state is not None and len(self.choices) % self.steps_between_states == 0:
            self.states.append(self.state["core"])
        given = {"is_init": self.is_init} if mask is None else {"is_init": self.is_init, MASK_KEY: mask}
        own = batch_of(given, tensordict.batch_size)
        action = self.step(own, policy.preprocessor.own(observation))
        extras = {name: each for name, each in own.items() if each is not given.get(name)}
        self.choices.append((self.is_init, action, extras))
        self.envs.set_action(tensordict, self.to_env(action))
        self._last = tensordict  # where the reward will be
        return tensordict

    def finish_step(self) -> None:
        """Once the environment has answered, and before its next step overwrites what it reported."""
        self.reports.append(self.envs.report(self._last))
        self.is_init = self.reports[-1].done

    @property
    def last_reward(self) -> Tensor | None:
        return None if self._last is None else self._last.get(("next", "reward")).flatten()

    def go_on_from(self, is_init: Tensor, reward: Tensor | None) -> None:
        self.is_init = is_init
        self._last = None if reward is None else batch_of({"next": {"reward": reward}}, reward.shape)


class TorchRLLoop:
    """It resets the environment. Its place in it is kept in `envs`, where evaluations and checkpoints find it."""

    def __init__(self, envs: TensorEnv, policy: Policy, steps: int, seed: int) -> None:
        self.envs, self.module = envs, RecordingModule(policy, envs)
        envs.env.set_seed(seed)
        self.collector = Collector(
            envs.env,
            self.module,
            frames_per_batch=envs.num_envs * steps,
            use_buffers=False,
            trust_policy=True,
            track_traj_ids=False,
            no_cuda_sync=True,
            auto_register_policy_transforms=False,
        )
        weakref.finalize(self, self.collector.shutdown, close_env=False)  # a simulator outlives its collectors
        envs.env._collector = None  # a weak reference, with which the environment could not be pickled
        envs.begin(self.collector._carrier)

    def rollout(self, steps_between_states: int) -> TensorDictBase:
        self.collector.env, self.collector._carrier = self.envs.env, self.envs.carrier
        self.module.begin_rollout(steps_between_states)
        with self.module.module.acting():
            steps = self.collector.rollout()
        self.module.finish_step()
        self.envs.carrier = self.collector._carrier
        return steps
