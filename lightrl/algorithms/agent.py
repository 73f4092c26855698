"""What all reinforcement-learning methods share: a policy that collects rollouts, and the settings that shape it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from lightrl import checks
from lightrl.algorithms.base import Algorithm
from lightrl.collect.collector import RolloutPlan
from lightrl.collect.evaluation import evaluate_policy
from lightrl.collect.rollouts import rollout_source
from lightrl.collect.source import Setup, Source
from lightrl.envs.factory import Env
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.networks.cores import CORES
from lightrl.networks.layers import ACTIVATIONS
from lightrl.networks.normalizers import RunningMoments
from lightrl.networks.policy import Policy
from lightrl.networks.trunk import Architecture
from lightrl.schedules import Rate, check_rate


class Agent(Algorithm):
    """Args:
    lr: the learning rate. Like every `Rate`, a number or a schedule: a function of progress from 0 to 1.
    critic_lr: the critic's, if it should differ.
    gamma: the discount.
    rollout_steps: steps of each environment in a rollout.
    hidden: widths of the hidden layers.
    activation: "relu", "tanh", "elu" or "silu".
    core: None for a feed-forward policy, or "lstm", "gru", "rgu", "stacked" or "episodic".
    core_size: the core's units.
    core_inputs: what a core reads of the previous step: "action", "reward", both or neither.
    encoder: called with the observation space to make a module from [N, ...] observations to [N, features].
        The default convolves images, makes indices one-hot and flattens the rest.
    normalize_observations: standardise by running moments, which are saved with the policy. 8-bit images are
        only scaled to 0..1.
    normalize_rewards: divide rewards by the deviation of the running discounted return. Reported returns stay raw.
    frame_stack: how many of the latest observations the policy sees.
    time_aware: add the episode's step count to the observation.
    image_layout: "chw" or "hwc" for three-dimensional observations, "auto" to take the shorter end as the
        channels, or "flat" to convolve nothing.
    optimizer: "adam" or "rmsprop".
    betas: Adam's decay rates for its two moments. RMSprop uses the second.
    optimizer_eps: what either adds to the denominator of a step.
    max_grad_norm: the limit on the gradient's norm, or None.
    """

    policy: Policy
    _lagging = False

    def __init__(
        self,
        *,
        lr: Rate = 3e-4,
        critic_lr: Rate | None = None,
        gamma: float = 0.99,
        rollout_steps: int = 16,
        hidden: Sequence[int] = (64, 64),
        activation: str = "relu",
        core: str | None = None,
        core_size: int = 64,
        core_inputs: Sequence[str] = ("action", "reward"),
        encoder: Callable[[Any], nn.Module] | None = None,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        frame_stack: int = 1,
        time_aware: bool = False,
        image_layout: str = "auto",
        optimizer: str = "adam",
        betas: Sequence[float] = (0.9, 0.999),
        optimizer_eps: float = 1e-8,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__()
        if isinstance(encoder, nn.Module) or not (encoder is None or callable(encoder)):
            raise UsageError("encoder must be a class or a function that takes the observation space, not an instance.")
        self.lr = check_rate("lr", lr)
        self.critic_lr = None if critic_lr is None else check_rate("critic_lr", critic_lr)
        self.gamma = checks.fraction("gamma", gamma)
        self.rollout_steps = checks.whole("rollout_steps", rollout_steps)
        self.hidden = tuple(checks.whole("Each width in hidden", width) for width in checks.several(hidden))
        self.core = None if core is None else checks.one_of("core", core, CORES)
        self.architecture = Architecture(
            hidden=self.hidden,
            activation=checks.one_of("activation", activation, ACTIVATIONS),
            core=self.core,
            core_size=checks.whole("core_size", core_size),
            core_inputs=tuple(
                checks.one_of("core_inputs", i, ("action", "reward")) for i in checks.several(core_inputs)
            ),
            encoder=encoder,
            normalize_observations=checks.flag("normalize_observations", normalize_observations),
            frame_stack=checks.whole("frame_stack", frame_stack),
            time_aware=checks.flag("time_aware", time_aware),
            image_layout=checks.one_of("image_layout", image_layout, ("auto", "chw", "hwc", "flat")),
        )
        self.reward_moments = RunningMoments() if checks.flag("normalize_rewards", normalize_rewards) else None
        self.optimizer_name = checks.one_of("optimizer", optimizer, ("adam", "rmsprop"))
        self.betas = tuple(checks.number("Each of betas", beta, 0, 0.999999) for beta in checks.several(betas))
        if len(self.betas) != 2:
            raise UsageError(f"betas must be two numbers, such as (0.9, 0.999), got {betas!r}.")
        self.optimizer_eps = checks.positive("optimizer_eps", optimizer_eps)
        self.max_grad_norm = None if max_grad_norm is None else checks.positive("max_grad_norm", max_grad_norm)

    @classmethod
    def objection(cls, spaces: Spaces) -> str | None:
        """Why this method cannot act in these spaces, if it cannot."""
        return None

    @classmethod
    def fixed_at_start(cls, settings: dict[str, Any]) -> dict[str, Any]:
        names = ("optimizer", "optimizer_eps", "initial_std", "temperature", "learn_temperature")
        return {name: settings.get(name) for name in names} | {
            "betas": checks.several(settings.get("betas")),
            "Whether there is a critic_lr": settings.get("critic_lr") is not None,
        }

    def ensure_built(self, spaces: Spaces) -> None:
        if objection := self.objection(spaces):
            from lightrl.algorithms import METHODS

            fitting = ", ".join(name for name, method in METHODS.items() if not method.objection(spaces))
            raise UsageError(f"{type(self).__name__} {objection} These fit the environment as it is: {fitting}.")
        super().ensure_built(spaces)

    def begin_run(self, setup: Setup) -> list[str]:
        self._lagging = setup.asynchronous
        layouts = self.policy.trunk.history.layouts
        shapes = self.policy.spaces.observations.leaves
        images = ", ".join(f"{name or 'observation'} {shapes[name].shape} as {way}" for name, way in layouts.items())
        notices = [f"Reading {images}; image_layout changes that."] if images else []
        if setup.env.is_atari and self.architecture.frame_stack == 1 and not self.core:
            notices.append("One Atari frame shows no motion. The usual setting is frame_stack=4.")
        return notices

    def rollout_plan(self) -> RolloutPlan:
        return RolloutPlan(self.rollout_steps, None if self.reward_moments is None else self.gamma)

    def make_source(self, setup: Setup) -> Source:
        return rollout_source(self.policy, self.rollout_plan(), setup)

    def evaluate(self, env: Env, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> dict[str, Any]:
        return evaluate_policy(self.policy, env, episodes, seed, greedy=greedy, max_steps=max_steps)

    def make_optimizer(self, actor: Iterable[Tensor] = (), critic: Iterable[Tensor] = ()) -> Optimizer:
        """Each group names the setting that gives its rate, which `optimize` reads at every step."""
        rates = ((list(actor), "lr"), (list(critic), "lr" if self.critic_lr is None else "critic_lr"))
        groups = [{"params": some, "rate": name, "lr": self.now(getattr(self, name))} for some, name in rates if some]
        if self.optimizer_name == "rmsprop":
            return torch.optim.RMSprop(groups, alpha=self.betas[1], eps=self.optimizer_eps, foreach=True)
        return torch.optim.Adam(groups, betas=(self.betas[0], self.betas[1]), eps=self.optimizer_eps, fused=True)

    def scale_rewards(self, reward: Tensor) -> Tensor:
        return reward if self.reward_moments is None else self.reward_moments.rescale(reward)

    def track_lag(self, rollout: TensorDict) -> None:
        if self._lagging:
            self.record("policy_lag", self.clock.updates - rollout["collector", "policy_version"][:, 0])

    def track_rewards(self, rollout: TensorDict) -> None:
        if self.reward_moments is not None:
            self.reward_moments.update(rollout["next", "running_return"][rollout["weight"] > 0].to(self.device))

    def track_observations(self, rollout: TensorDict) -> None:
        if self.policy.trunk.scaler.tracked:
            self.policy.trunk.scaler.update(rollout["observation"], rollout["weight"] > 0)
