"""The Harlow task with all but one of the settings of BKHMSI/Meta-RL-Harlow: slower, and less accurate."""

from lightrl import Callback, Engine, Recipe
from lightrl.algorithms import A3C
from lightrl.experiments import TrialAccuracyPlot


class EpisodeBudget(Callback):
    """The original's budget is 2,500 episodes for each of its 8 workers; `frames` below is only a ceiling."""

    def on_episode(self, run, episode):
        if run.clock.episodes >= 20_000:
            run.stop()


recipe = Recipe(
    algorithm=A3C(
        core="lstm",
        core_size=256,
        hidden=(64, 128),
        activation="relu",
        rollout_steps=20,
        update_at_episode_end=True,
        sum_losses=True,
        gamma=0.91,
        gae_lambda=1.0,
        value_cost=0.2,  # 0.4 times half the squared error
        entropy_cost=0.01,  # at the original's 0.001, a run may settle on walking one way round the ring
        optimizer="rmsprop",
        lr=7.5e-4,
        betas=(0.9, 0.99),
        max_grad_norm=None,
        normalize_observations=False,
        normalize_rewards=False,
    ),
    env="lightrl/Harlow1D-v0",
    engine=Engine(
        frames=2_000_000,
        workers=8,
        num_envs=8,
        eval_episodes=1000,
        callbacks=[EpisodeBudget(), TrialAccuracyPlot()],
    ),
)
