import json
import math
import shutil

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import blobs, checkpoint_of, same_weights, small
from PIL import Image
from torch import distributions
from torch.testing import assert_close

from lightrl import Data, UsageError, load_policy
from lightrl.algorithms import CMAES, DQN, IMPALA, PPO, VAE, ConvVAE
from lightrl.cli import main
from lightrl.experiments import TrainEncoder
from lightrl.functional.variational import log_importance, prior_kl, reconstruction_loss
from lightrl.networks.autoencoders import FrozenCodes

CATCH = "lightrl/Catch-v0"


def tiny(method=VAE, **settings):
    return method(**{"latent_size": 3, "hidden": (16,), "epochs": 2, "batch_size": 16} | settings)


def test_the_terms_match_torchs_distributions():
    mean, log_var, code, logits = torch.randn(4, 5, 7, generator=torch.Generator().manual_seed(0))
    posterior, prior, bits = (
        distributions.Normal(mean, (log_var / 2).exp()),
        distributions.Normal(0, 1),
        (code > 0) * 1.0,
    )
    assert_close(prior_kl(mean, log_var), distributions.kl_divergence(posterior, prior).sum(1))
    assert_close(log_importance(code, mean, log_var), (prior.log_prob(code) - posterior.log_prob(code)).sum(1))
    bernoulli, gaussian = distributions.Bernoulli(logits=logits), distributions.Normal(logits, 0.5**0.5)
    assert_close(reconstruction_loss(logits, bits, "bernoulli"), -bernoulli.log_prob(bits).sum(1))
    assert_close(reconstruction_loss(logits, code, "gaussian"), -gaussian.log_prob(code).sum(1))


def test_worked_numbers(engine):
    assert prior_kl(torch.ones(8), torch.zeros(8)) == 4
    assert reconstruction_loss(torch.zeros(1, 784), torch.rand(1, 784), "bernoulli").item() == pytest.approx(543.4274)
    engine(1).evaluate(vae := VAE(latent_size=8), np.zeros((4, 28, 28)))
    assert sum(parameter.numel() for parameter in vae.parameters()) == 638_400


def test_the_bounds_approach_the_likelihood_found_by_integration(engine):
    vae, data, trainer = tiny(latent_size=1, importance_samples=3000, epochs=10, lr=1e-2), Data(blobs(20)), engine(1)
    trainer.replace(frames=None).fit(vae, data)
    codes, test = torch.linspace(-7, 7, 4001)[:, None], data.examples.test / 255
    pixels = vae.decode(codes).flatten(1).double()
    joint = test.flatten(1).double() @ pixels.logit().T + (1 - pixels).log().sum(1) - codes.T**2 / 2
    exact = (joint.logsumexp(1) + math.log(14 / 4000 / math.sqrt(2 * math.pi))).mean().item()
    results = trainer.evaluate(vae, data)
    assert results["iwae"] == pytest.approx(exact, abs=0.1) and results["elbo"] < results["iwae"] - 0.05
    assert results["elbo"] == pytest.approx(-results["reconstruction"] - results["kl"])


@pytest.mark.parametrize(("method", "shape"), [(VAE, (8, 8)), (ConvVAE, (9, 10, 3))])
def test_from_fit_to_eval_with_epochs_pictures_and_an_extension(method, shape, tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(60, size=(50, *shape)))
    run, settings = tmp_path / "run", ["algorithm.epochs=3", "algorithm.batch_size=16", "engine.eval_every=60"]
    words = ["--algo", method.__name__, "--env", str(tmp_path / "x.npy"), "--out", str(run), "--set", *settings]
    assert main(["fit", *words]) == 0 and "x.npy" in capsys.readouterr().out
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["frames"], summary["updates"]) == (120, 9)
    assert len(list(run.glob("pictures/reconstructions-*.png"))) == 2
    assert Image.open(run / "pictures/samples-0000000120.png").size == (8 * (shape[1] + 2), 8 * (shape[0] + 2))
    assert main(["fit", "--resume", str(run), "--set", "algorithm.epochs=8"]) == 0 and capsys.readouterr()
    assert checkpoint_of(run)["lightrl"]["clock"]["frames"] == 320
    assert main(["eval", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["elbo"] > summary["evaluation"]["elbo"]


def test_each_epoch_shows_every_example_once_even_to_two_learners(engine):
    class Watched(VAE):
        def update(self, batch):
            self.seen = [*getattr(self, "seen", []), *batch["example"][:, 0].tolist()]
            super().update(batch)

    data = Data(np.arange(100.0).reshape(50, 2) - 7)
    one, two = (tiny(Watched, likelihood="gaussian", batch_size=size) for size in (16, 8))
    assert engine(80).fit(one, data)["updates"] == engine(80, learners=2).fit(two, data)["updates"] == 6
    assert sorted(one.seen[:40]) == sorted(one.seen[40:]) == sorted(data.examples.train[:, 0].tolist())
    assert one.seen[:40] != one.seen[40:] and two.seen == one.seen[::2]


def test_every_setting_changes_what_is_learned_and_the_loss_runs_on_any_device(engine):
    def weights(**settings):
        engine(1).replace(frames=None).fit(vae := tiny(ConvVAE, **settings), blobs(20))
        return vae

    before = weights()
    changes = {"latent_size": 2, "hidden": (), "beta": 9, "likelihood": "gaussian", "lr": 0.1, "batch_size": 4}
    for name, value in (changes | {"epochs": 1, "channels": (3,)}).items():
        assert not same_weights(weights(**{name: value}), before), name
    assert before.to("meta").loss({"example": torch.zeros(2, 1, 8, 8, device="meta")}).total(None).is_meta


@pytest.mark.parametrize(
    "make",
    [lambda **s: small(PPO, frame_stack=2, **s), lambda **s: small(DQN, **s), lambda **s: small(IMPALA, **s), CMAES],
)
def test_a_trained_encoder_serves_any_agent_frozen_and_is_saved_with_it(engine, make):
    first, second, vae = engine(64), engine(128, workers=0), tiny()
    first.fit(vae, Data(CATCH, frames=40))
    agent = make(encoder=VAE.load_from_checkpoint(first.out).as_encoder())
    second.fit(agent, CATCH)
    shutil.rmtree(first.out)
    policy, picture = load_policy(second.out), torch.randint(256, (1, 1, 16, 16), dtype=torch.uint8)
    stack = picture.repeat(1, agent.architecture.frame_stack, 1, 1)
    codes = policy.trunk.encoder(policy.trunk.scaler(stack))
    assert agent.clock.updates and isinstance(policy.trunk.encoder, FrozenCodes)
    assert_close(codes[:, :3], vae.encode(picture))
    assert main(["fit", "--resume", str(second.out), "--frames", "400"]) == 0


def test_an_encoder_must_be_trained_and_must_fit(engine):
    with pytest.raises(UsageError, match="untrained"):
        engine(10).fit(CMAES(encoder=tiny().as_encoder()), CATCH)
    trainer = engine(10, callbacks=[TrainEncoder(Data(CATCH, frames=40))])
    trainer.fit(agent := CMAES(encoder=tiny().as_encoder()), CATCH)
    vae = VAE.load_from_checkpoint(trainer.out / "encoder")
    assert vae.clock.frames == 64 and same_weights(vae.encoder, agent.policy.trunk.encoder.encoder)
    with pytest.raises(UsageError, match="knows examples of shape"):
        vae.as_encoder()(Box(0, 255, (3, 20, 20), np.uint8))
