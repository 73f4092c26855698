"""The settings that each base passes on, for type checkers. Their defaults and meanings are with the constructors."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from torch import nn
from torch.optim import Optimizer

from lightrl.config.schedules import Rate
from lightrl.data.dataset import Dataset
from lightrl.exploration import Exploration
from lightrl.networks.layers import Activation


class NetworkSettings(TypedDict, total=False):
    hidden: Sequence[int]
    activation: Activation
    core: str | Callable[..., nn.Module] | None
    core_size: int
    core_inputs: Sequence[str]
    encoder: str | Callable[[Any], nn.Module] | None
    normalize_observations: bool
    frame_stack: int
    time_aware: bool
    image_layout: str
    max_elements: int
    max_edges: int


class PartSettings(NetworkSettings, total=False):
    optimizer: str | Callable[..., Optimizer]
    betas: Sequence[float]
    optimizer_eps: float


class RateSettings(PartSettings, total=False):
    lr: Rate
    critic_lr: Rate | None
    gamma: float
    max_grad_norm: float | None


class LearningSettings(RateSettings, total=False):
    rollout_steps: int
    normalize_rewards: bool | Literal["rms"]
    info_keys: Sequence[str]


class GradientSettings(LearningSettings, total=False):
    exploration: Exploration | str | None


class ActorCriticSettings(GradientSettings, total=False):
    entropy_cost: Rate
    value_cost: Rate
    initial_std: float
    squash_mean: bool
    privileged_keys: Sequence[str]


class OnPolicySettings(ActorCriticSettings, total=False):
    gae_lambda: float
    value_lambda: float | None
    normalize_advantages: bool


class PPOSettings(OnPolicySettings, total=False):
    epochs: int
    batch_size: int
    clip: Rate
    value_clip: Rate | None
    target_kl: float | None
    desired_kl: float | None
    sequence_length: int | None
    center_values: bool


class ReplaySettings(LearningSettings, total=False):
    hindsight: bool
    demonstrations: str | os.PathLike[str] | Dataset | None
    demonstration_share: Rate
    buffer_size: int
    batch_size: int
    warmup_frames: int
    updates_per_frame: float | None
    n_step: int
    prioritized: bool
    priority_exponent: float
    importance_exponent: Rate
    sequence_length: int
    burn_in: int
    replay_device: str | None
    replay_folder: str | os.PathLike[str] | None


class OffPolicySettings(ReplaySettings, total=False):
    exploration: Exploration | str | None


class QLearningSettings(ReplaySettings, total=False):
    double: bool
    dueling: bool
    huber: float | None
    target_every: int
    tau: Rate
    reward_scale: float


class DQNSettings(QLearningSettings, total=False):
    exploration: Exploration | str


class C51Settings(DQNSettings, total=False):
    atoms: int
    v_min: float | None
    v_max: float | None


class QActorCriticSettings(OffPolicySettings, total=False):
    privileged_keys: Sequence[str]
    action_bound: float | None
    tau: Rate


class SACSettings(QActorCriticSettings, total=False):
    temperature: float
    learn_temperature: bool
    target_entropy: float | None


class DDPGSettings(QActorCriticSettings, total=False):
    exploration_noise: Rate


class OfflineSettings(RateSettings, total=False):
    batch_size: int
    n_step: int
    sequence_length: int
    burn_in: int


class IQLSettings(OfflineSettings, total=False):
    tau: Rate
    privileged_keys: Sequence[str]
    action_bound: float | None


class TD3BCSettings(IQLSettings, total=False):
    policy_delay: int
    target_noise: Rate
    target_noise_clip: float


class SearchSettings(NetworkSettings, total=False):
    episodes: int
    max_episode_steps: int
    start: Sequence[float] | np.ndarray | None
    target_cost: float | None


class EvolutionSettings(SearchSettings, total=False):
    population: int


class VAESettings(TypedDict, total=False):
    latent_size: int
    hidden: Sequence[int]
    beta: Rate
    likelihood: str
    lr: Rate
    batch_size: int
    epochs: int
    importance_samples: int
