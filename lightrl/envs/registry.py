"""Gymnasium ids for the environments that ship with lightrl."""

import gymnasium as gym


def register_environments() -> None:
    single, batched = "lightrl.envs.harlow:Harlow", "lightrl.envs.harlow:BatchedHarlow"
    for name, recurring in (("Harlow1D-v0", False), ("Harlow1DRecurring-v0", True)):
        gym.register(f"lightrl/{name}", single, vector_entry_point=batched, kwargs={"recurring": recurring})
    for name in ("Bandit", "TwoStep"):
        module = "lightrl.envs.bandits"
        gym.register(f"lightrl/{name}-v0", f"{module}:{name}", vector_entry_point=f"{module}:Batched{name}")
    for name in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0"):
        gym.register(f"lightrl/{name}", f"lightrl.envs.classic_control:make_{name.partition('-')[0].lower()}")
    gym.register("lightrl/Catch-v0", entry_point="lightrl.envs.catch:Catch")
    gym.register("lightrl/CartPoleNoVelocity-v0", entry_point="lightrl.envs.partial:cartpole_without_velocity")
    gym.register("lightrl/PendulumNoVelocity-v0", entry_point="lightrl.envs.partial:pendulum_without_velocity")
