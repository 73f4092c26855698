"""Training an agent's autoencoder first, within the agent's own run."""

from pathlib import Path

from lightrl.algorithms.hooks import Run
from lightrl.algorithms.vae_encoder import VAEEncoder
from lightrl.config.configurable import Configurable
from lightrl.distributed import collectives
from lightrl.engine import Callback, Engine
from lightrl.errors import UsageError
from lightrl.networks.autoencoders import FrozenCodes


class TrainEncoder(Configurable, Callback):
    """Fits the untrained VAE behind an agent's `encoder=vae.as_encoder()`, as a run in the folder `encoder`.

    Args:
        data: whatever `lightrl.Data` takes; usually the agent's environment.
    """

    def __init__(self, data: object) -> None:
        self.data = data

    def on_start(self, run: Run) -> None:
        encoder = getattr(getattr(run.algorithm, "architecture", None), "encoder", None)
        if not isinstance(encoder, VAEEncoder) or collectives.world_size > 1:
            raise UsageError("TrainEncoder needs one learner, and an algorithm with encoder=VAE(...).as_encoder().")
        untrained = [each for each in run.algorithm.modules() if isinstance(each, FrozenCodes) and not each.trained]
        if untrained:
            vae, folder = encoder.vae.replace(), Path(run.folder, "encoder")
            run.say(f"Training the {type(vae).__name__} first, in {folder}.")
            engine = Engine(seed=run._seed, out=folder, console=False, accelerator=str(run.algorithm.device))
            summary = engine.fit(vae, self.data, resume="auto")
            run.say(f"Its test ELBO is {summary['evaluation']['elbo']:.4g}.")
            for codes in untrained:
                codes.take(vae.encoder)
