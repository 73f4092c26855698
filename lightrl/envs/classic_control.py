"""Gymnasium's classic control tasks as functions. Their constants have the names that they have there.

`move_cart_pole` and `move_pendulum` take arrays too, and keep Gymnasium's order of operations so as to round alike.
"""

import math
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from lightrl.config import checks
from lightrl.envs.functional import FunctionalEnv
from lightrl.envs.history import library_of

_Stepped = tuple[Tensor, Tensor | float, Tensor | bool]


def _within(*limits: float) -> Box:
    return Box(-np.array(limits, np.float32), np.array(limits, np.float32))


def _wrapped(angle: Any) -> Any:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class CartPole(FunctionalEnv):
    """`lightrl/CartPole-v1` (Barto et al. 1983). The state is the observation."""

    gravity, masspole, total_mass, length, polemass_length, force_mag, tau = 9.8, 0.1, 1.1, 0.5, 0.05, 10.0, 0.02
    x_threshold, theta_threshold_radians = 2.4, math.radians(12)
    observation_space = _within(2 * x_threshold, math.inf, 2 * theta_threshold_radians, math.inf)
    action_space, max_steps, noise_size = Discrete(2), 500, 4

    def initial(self, noise: Tensor) -> Tensor:
        return 0.1 * noise - 0.05

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> _Stepped:
        variables, has_fallen = move_cart_pole(self, state.T, action)
        return variables.T, 1.0, has_fallen


def move_cart_pole(model: Any, state: Any, action: Any) -> tuple[Any, Any]:
    """From [4, N] variables to the next, and to where the episode has ended."""
    (_, speed, angle, spin), library = state, library_of(state)
    cos, sin = library.cos(angle), library.sin(angle)
    force = model.force_mag * (2 * action - 1)
    push = (force + model.polemass_length * (spin * spin) * sin) / model.total_mass
    inertia = model.length * (4 / 3 - model.masspole * (cos * cos) / model.total_mass)
    turning = (model.gravity * sin - cos * push) / inertia
    speeding = push - model.polemass_length * turning * cos / model.total_mass
    state = state + model.tau * (np.array if library is np else torch.stack)([speed, speeding, spin, turning])
    reach = abs(state)
    return state, (reach[0] > model.x_threshold) | (reach[2] > model.theta_threshold_radians)


class Pendulum(FunctionalEnv):
    """`lightrl/Pendulum-v1`. The state is the angle from upright, and the angular speed.

    Args:
        g: the acceleration of gravity.
    """

    max_speed, max_torque, dt, m, l = 8.0, 2.0, 0.05, 1.0, 1.0  # noqa: E741
    observation_space, action_space, max_steps, noise_size = _within(1, 1, max_speed), _within(max_torque), 200, 2

    def __init__(self, g: float = 10.0) -> None:
        self.g = checks.number("g", g, -math.inf)

    def initial(self, noise: Tensor) -> Tensor:
        angle, spin = (2 * noise - 1).T
        return torch.stack([math.pi * angle, spin], 1)

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.T
        return torch.stack([angle.cos(), angle.sin(), spin], 1)

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> _Stepped:
        variables, reward = move_pendulum(self, state.T, action, torch.square)
        return torch.stack(variables, 1), reward, False


def move_pendulum(model: Any, state: Any, action: Any, square: Any) -> tuple[Any, Any]:
    """From [2, N] variables to the next, and to the rewards."""
    (angle, spin), torque = state, action[:, 0].clip(-model.max_torque, model.max_torque)
    cost = square(_wrapped(angle)) + 0.1 * square(spin) + 0.001 * square(torque)
    turning = 3 * model.g / (2 * model.l) * library_of(angle).sin(angle) + 3 / (model.m * model.l**2) * torque
    spin = (spin + turning * model.dt).clip(-model.max_speed, model.max_speed)
    return (angle + spin * model.dt, spin), -cost


class MountainCar(FunctionalEnv):
    """`lightrl/MountainCar-v0` (Moore 1990). The state is the observation: the position and the speed."""

    min_position, max_position, max_speed, goal_position, force, gravity = -1.2, 0.6, 0.07, 0.5, 0.001, 0.0025
    observation_space = Box(np.float32([min_position, -max_speed]), np.float32([max_position, max_speed]))  # type: ignore[arg-type]
    action_space, max_steps, noise_size = Discrete(3), 200, 1

    def initial(self, noise: Tensor) -> Tensor:
        return torch.cat([0.2 * noise - 0.6, torch.zeros_like(noise)], 1)

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> _Stepped:
        position, speed = state.T
        speed = speed + self.force * (action - 1) - self.gravity * (3 * position).cos()
        speed = speed.clamp(-self.max_speed, self.max_speed)
        position = (position + speed).clamp(self.min_position, self.max_position)
        speed = speed.masked_fill((position == self.min_position) & (speed < 0), 0)
        return torch.stack([position, speed], 1), -1.0, (position >= self.goal_position) & (speed >= 0)


class Acrobot(FunctionalEnv):
    """`lightrl/Acrobot-v1` (Sutton and Barto 1998). The state is the angles of the two links, and their speeds.

    Each link has a mass, a length and a moment of inertia of 1, and its centre of mass in the middle.
    """

    dt, gravity, MAX_VEL_1, MAX_VEL_2 = 0.2, 9.8, 4 * math.pi, 9 * math.pi
    observation_space = _within(1, 1, 1, 1, MAX_VEL_1, MAX_VEL_2)
    action_space, max_steps, noise_size = Discrete(3), 500, 4

    def initial(self, noise: Tensor) -> Tensor:
        return 0.2 * noise - 0.1

    def observe(self, state: Tensor) -> Tensor:
        upper, lower, *speeds = state.T
        return torch.stack([upper.cos(), upper.sin(), lower.cos(), lower.sin(), *speeds], 1)

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> _Stepped:
        start, torque = state.T, action - 1.0
        slopes = [self._slope(start, torque)]
        for share in (0.5, 0.5, 1.0):  # a step of Runge and Kutta's method
            slopes.append(self._slope(start + share * self.dt * slopes[-1], torque))
        end = start + self.dt / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])
        upper, lower = _wrapped(end[:2])
        speeds = end[2].clamp(-self.MAX_VEL_1, self.MAX_VEL_1), end[3].clamp(-self.MAX_VEL_2, self.MAX_VEL_2)
        is_up = upper.cos() + (upper + lower).cos() < -1
        return torch.stack([upper, lower, *speeds], 1), is_up.float() - 1, is_up

    def _slope(self, state: Tensor, torque: Tensor) -> Tensor:
        upper, lower, upper_speed, lower_speed = state
        cos, half_sin = lower.cos(), 0.5 * lower.sin()
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        on_lower = 0.5 * self.gravity * (upper + lower).sin()
        on_upper = (
            1.5 * self.gravity * upper.sin() + on_lower - half_sin * lower_speed * (lower_speed + 2 * upper_speed)
        )
        share = coupling / inertia
        lower_turning = (torque + share * on_upper - half_sin * upper_speed**2 - on_lower) / (1.25 - share * coupling)
        return torch.stack([upper_speed, lower_speed, -(coupling * lower_turning + on_upper) / inertia, lower_turning])


def _maker(kind: type[FunctionalEnv]) -> Callable[..., gym.Env]:
    """For Gymnasium's registry, with the arguments of the class."""
    return update_wrapper(lambda **arguments: kind(**arguments).to_gymnasium(), kind, updated=())


make_cartpole, make_pendulum, make_mountaincar, make_acrobot = map(_maker, (CartPole, Pendulum, MountainCar, Acrobot))
