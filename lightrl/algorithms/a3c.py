"""Asynchronous advantage actor-critic: Mnih et al. (2016), https://arxiv.org/abs/1602.01783."""

from dataclasses import replace

from tensordict import TensorDict

from lightrl.algorithms.a2c import A2C
from lightrl.algorithms.capabilities import Capabilities
from lightrl.collect.hogwild import Hogwild
from lightrl.collect.rollouts import rollout_source
from lightrl.collect.source import Setup, Source
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting

_IN_FLOAT32 = "A3C's workers learn in plain float32. Leave compile and precision out, or use A2C."


@has_settings
class A3C(A2C):
    """A2C's update, run by each worker on its own rollouts and applied to shared weights and optimiser state.

    Workers take no lock, so a run with several is not repeatable. Each holds a copy of this object without a Trainer:
    `update` and `loss` must use `self.record`, not `self.log`, and only parameters and buffers reach the main process.

    Args:
        update_at_episode_end: also update as soon as an episode ends, as the paper does with its one environment a
            worker. With many, it makes most rollouts short.
        sum_losses: sum each step's loss over the rollout, as the paper does, and not average it.
    """

    default_num_envs = 32
    default_workers = 2
    capabilities = Capabilities(
        refuses={
            "publish_every": "A3C's workers share the weights and see every update. Leave publish_every out.",
            ("learners", "workers"): "A3C's workers are its learners. Leave learners out, or use A2C or IMPALA.",
            ("compile", "local workers"): _IN_FLOAT32,
            ("precision", "local workers"): _IN_FLOAT32,
            ("gpu", "local workers"): "A3C's workers share their weights in CPU memory. For a GPU use A2C or PPO.",
        }
    )

    update_at_episode_end: bool = setting(False, checks.flag)
    sum_losses: bool = setting(False, checks.flag)

    def learn(self, batch: TensorDict) -> None:
        if self.sum_losses:
            batch["weight"] = batch["weight"] * batch["weight"].count_nonzero()
        super().learn(batch)

    def make_source(self, setup: Setup) -> Source:
        plan = replace(self.rollout_plan(), stop_at_episode_end=self.update_at_episode_end)
        if setup.backend == "ray":
            return rollout_source(self.policy, plan, replace(setup, asynchronous=True))
        return Hogwild(self, plan, setup) if setup.workers else rollout_source(self.policy, plan, setup)

    def training_step(self, batch: TensorDict, batch_idx: int) -> None:
        if "action" in batch:  # workers deliver only reports of what they have learned
            self.update(batch)

    def expected_updates(self, setup: Setup) -> float:
        return 0 if self.update_at_episode_end else super().expected_updates(setup)  # whose batches vary in size

    def begin_run(self, setup: Setup) -> list[str]:
        notices = super().begin_run(setup)
        if setup.backend == "ray":
            return [*notices, "Ray's actors share no memory, so they only collect: this run is asynchronous A2C."]
        return notices if setup.workers else [*notices, "With workers=0 nothing is asynchronous: this run is A2C."]
