"""Variational autoencoders: Kingma and Welling (2014), https://arxiv.org/abs/1312.6114."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from lightrl.algorithms.base import Algorithm
from lightrl.algorithms.capabilities import Capabilities
from lightrl.algorithms.hooks import Run
from lightrl.algorithms.problems import Problem
from lightrl.algorithms.vae_encoder import VAEEncoder
from lightrl.aliases import Results
from lightrl.collect.examples import ShuffledExamples
from lightrl.collect.source import Setup, Source
from lightrl.config import checks
from lightrl.config.fields import has_settings, setting
from lightrl.config.schedules import Rate, check_rate
from lightrl.data import pictures
from lightrl.data.data import Data
from lightrl.data.forms import as_floats
from lightrl.distributed import collectives
from lightrl.envs.factory import Task
from lightrl.envs.spaces import Spaces
from lightrl.errors import UsageError
from lightrl.functional.variational import LIKELIHOODS, log_importance, prior_kl, reconstruction_loss
from lightrl.networks import autoencoders
from lightrl.networks.modes import eval_mode
from lightrl.optim.loss import Loss
from lightrl.runtime import noise
from lightrl.runtime.seeding import fork_rng
from lightrl.storage.checkpoint import Checkpoint

_MOST_SAMPLES = 100_000
_IN_MEMORY = "A {name} has its data in memory. Leave out workers, num_envs and backend."


class _Examples(Problem):
    def task(self, env: object) -> Data:
        return env if isinstance(env, Data) else Data(env)

    def infer_spaces(self, task: Data, eval_task: Task | None = None) -> tuple[Spaces, None]:
        train = task.examples.train
        if self.algorithm.likelihood == "bernoulli" and train.is_floating_point():
            low, high = min(part.min() for part in task.examples), max(part.max() for part in task.examples)
            if low < 0 or high > 1:
                raise UsageError(
                    f"{task} has values from {low:.3g} to {high:.3g}. Scale them to 0..1, or set likelihood='gaussian'."
                )
        return Spaces(Box(-np.inf, np.inf, train.shape[1:]), Discrete(1)), None

    def describe_spaces(self) -> str:
        return f"examples of {' x '.join(map(str, self.algorithm.shape))}, codes of {self.algorithm.latent_size}"

    def budget(self, task: Data, frames: int | None, resumed: Checkpoint | None) -> int:
        epochs, before = self.algorithm.epochs, self.algorithm.clock.budget
        if resumed is not None and resumed.algorithm["settings"].get("epochs", epochs) == epochs:
            return frames or before
        if resumed is not None and frames == before:  # the run's config holds it, and must not overrule `epochs`
            frames = None
        return frames or epochs * len(task.examples.train)

    def score(self, results: Results) -> float:
        return results["elbo"]


@has_settings
class VAE(Algorithm):
    """The Engine's `env` is its data: whatever `lightrl.Data` takes. A frame is one example.

    Args:
        latent_size: of a code.
        hidden: widths of the encoder's dense layers, which the decoder mirrors.
        beta: the weight of the KL term (Higgins et al. 2017).
        likelihood: "bernoulli" for values from 0 to 1, or "gaussian", which is squared error, for any.
        lr: Adam's rate.
        batch_size: examples in an update.
        epochs: the budget, unless the Engine is given `frames`.
        importance_samples: codes drawn for each test example in an evaluation.
    """

    capabilities = Capabilities(actions="none", refuses={"workers": _IN_MEMORY, "num_envs": _IN_MEMORY})
    default_num_envs = 1

    def loss(self, batch: TensorDict) -> Loss:
        """Terms `reconstruction` and `kl`. Outputs `mean`, `log_var`, `code` and `output`."""
        example = as_floats(batch["example"])
        mean, log_var = self.encoder(example).chunk(2, -1)
        code = _draw(mean, log_var)
        output = self.decoder(code)
        terms = {
            "reconstruction": reconstruction_loss(output, example, self.likelihood),
            "kl": self.now(self.beta) * prior_kl(mean, log_var),
        }
        return Loss(terms, {"mean": mean, "log_var": log_var, "code": code, "output": output})

    latent_size: int = setting(20, checks.whole)
    hidden: Sequence[int] = setting((400,), checks.each, checks.whole)
    beta: Rate = setting(1.0, check_rate)
    likelihood: str = setting("bernoulli", checks.one_of, LIKELIHOODS)
    lr: Rate = setting(1e-3, check_rate)
    batch_size: int = setting(128, checks.whole)
    epochs: int = setting(50, checks.whole)
    importance_samples: int = setting(10, checks.whole, 1, _MOST_SAMPLES)

    def make_encoder(self, shape: tuple[int, ...]) -> nn.Module:
        """From [N, *shape] examples to [N, 2 * latent_size]: a code's mean, then its log-variance."""
        return autoencoders.dense_encoder(shape, self.hidden, self.latent_size)

    def make_decoder(self, shape: tuple[int, ...]) -> nn.Module:
        """From codes to [N, *shape] logits or means."""
        return autoencoders.dense_decoder(shape, self.hidden, self.latent_size)

    def build(self, spaces: Spaces) -> None:
        self.shape = spaces.observation.shape or ()
        self.encoder, self.decoder = self.make_encoder(self.shape), self.make_decoder(self.shape)

    def configure_optimizers(self) -> Optimizer:
        return self.make_optimizer(self.parameters())

    def update(self, batch: TensorDict) -> None:
        self.run_update(self._gradient_step, batch)

    def _gradient_step(self, batch: TensorDict) -> None:
        self.optimize(self.loss(batch), batch)

    @torch.no_grad()
    def encode(self, examples: Tensor) -> Tensor:
        """The mean codes of [N, *shape] examples: bytes, or floats as in training."""
        return self.encoder(as_floats(examples.to(self.device))).chunk(2, -1)[0]

    @torch.no_grad()
    def decode(self, codes: Tensor) -> Tensor:
        """The expected examples."""
        output = self.decoder(codes.to(self.device))
        return output.sigmoid() if self.likelihood == "bernoulli" else output

    def as_encoder(self) -> VAEEncoder:
        """For any agent's `encoder`, which then sees the codes of its observations. The weights stay frozen."""
        return VAEEncoder(self, None if self.spaces is None else self.shape)

    @torch.no_grad()
    def evaluate(self, env: Data, episodes: int, seed: int, *, greedy: bool, max_steps: int) -> Results:
        """On all test examples: the `elbo`, its `reconstruction` and `kl` costs, and Burda et al.'s (2016) `iwae`."""
        self.ensure_built(self.problem.infer_spaces(env)[0])
        test = env.examples.test
        with fork_rng(seed), eval_mode(self):
            parts = [self._bounds(as_floats(some.to(self.device))) for some in test.split(256)]
        reconstruction, kl, iwae = torch.cat(parts).mean(0).tolist()
        return {
            "examples": len(test),
            "elbo": -reconstruction - kl,
            "reconstruction": reconstruction,
            "kl": kl,
            "iwae": iwae,
        }

    def _bounds(self, examples: Tensor) -> Tensor:
        mean, log_var = self.encoder(examples).chunk(2, -1)
        codes = _draw(mean.expand(self.importance_samples, -1, -1), log_var)
        costs = torch.stack([reconstruction_loss(self.decoder(code), examples, self.likelihood) for code in codes])
        iwae = (log_importance(codes, mean, log_var) - costs).logsumexp(0) - math.log(len(codes))
        return torch.stack([costs.mean(0), prior_kl(mean, log_var), iwae], 1)

    def on_evaluation(self, run: Run, results: Results) -> None:
        if len(self.shape) == 3 and collectives.rank == 0:
            shown = self._data.examples.test[:32]
            pairs = torch.stack([as_floats(shown), self.decode(self.encode(shown)).cpu()], 1).flatten(0, 1)
            codes = torch.randn(64, self.latent_size, generator=torch.Generator().manual_seed(0))
            for name, images in (("reconstructions", pairs), ("samples", self.decode(codes))):
                pictures.save_grid(
                    images.numpy(force=True), run.folder / "pictures" / f"{name}-{self.clock.frames:010d}.png"
                )

    @property
    def problem(self) -> Problem:
        return _Examples(self)

    def begin_run(self, setup: Setup) -> list[str]:
        self._data: Data = setup.env
        return []

    def make_source(self, setup: Setup) -> Source:
        train, test = self._data.examples
        epochs = f"{self.clock.budget / len(train):.4g} epochs, where a frame is one example"
        return ShuffledExamples(
            train, self.batch_size, f"{len(train):,} to train and {len(test):,} to test; {epochs}", setup
        )


@has_settings
class ConvVAE(VAE):
    """A VAE for pictures.

    Args:
        channels: of the convolutions before the dense layers, each of which halves the picture's sides.
    """

    default_settings = {"hidden": ()}

    channels: Sequence[int] = setting((32, 64), checks.each, checks.whole)

    def _set_up(self) -> None:
        checks.whole("The number of channels", len(self.channels))

    def make_encoder(self, shape: tuple[int, ...]) -> nn.Module:
        return autoencoders.conv_encoder(shape, self.channels, self.hidden, self.latent_size)

    def make_decoder(self, shape: tuple[int, ...]) -> nn.Module:
        return autoencoders.conv_decoder(shape, self.channels, self.hidden, self.latent_size)


def _draw(mean: Tensor, log_var: Tensor) -> Tensor:
    return mean + (0.5 * log_var).exp() * noise.normal_like(mean)
