"""What a trainer on these libraries starts from: plain torch's updates or products alone."""

import copy
from collections.abc import Callable
from itertools import pairwise

import torch
from log import Log
from torch import Tensor, nn
from work import PPO_EPOCHS, Work


def run(work: Work, seed: int, threads: int, log: Log) -> dict[str, float]:
    """The updates are on one fixed batch, with no environment, acting, replay or logging."""
    torch.set_num_threads(threads)
    if work.method in ("td3", "sac"):
        products = halfcheetah_products(work)
        for frames in range(work.warmup_frames, work.warmup_frames + 400, 2):
            for left, right in products:
                torch.mm(left, right)
            log.collected(frames)
        return log.conclude()
    network, loss = ppo(work) if work.method == "ppo" else q_learning(work)
    frames_each = work.batch_size / PPO_EPOCHS if work.method == "ppo" else 1 / work.updates_per_frame
    optimizer = torch.optim.Adam(network.parameters(), 1e-5, fused=True)
    for update in range(int(work.frames / frames_each) // 4):
        optimizer.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 10)
        optimizer.step()
        log.collected(work.warmup_frames + int(update * frames_each))
    return log.conclude()


def halfcheetah_products(work: Work) -> list[tuple[Tensor, Tensor]]:
    """The matrix products of two updates."""

    def passes(widths: tuple[int, ...], forward: int, to_inputs: int, to_weights: int) -> list[tuple[Tensor, Tensor]]:
        found = []
        for depth, (inputs, outputs) in enumerate(pairwise(widths)):
            x, y, weight = torch.rand(rows, inputs), torch.rand(rows, outputs), torch.rand(outputs, inputs)
            found += [(x, weight.T)] * forward + [(y.T, x)] * to_weights
            found += [(y, weight)] * (to_inputs + to_weights * (depth > 0))
        return found

    rows, critic = work.batch_size, (23, *work.hidden, 1)
    if work.method == "td3":
        return passes((17, *work.hidden, 6), 3, 0, 1) + passes(critic, 9, 1, 4)
    return passes((17, *work.hidden, 12), 4, 0, 2) + passes(critic, 12, 4, 4)


def stack(layers: list[nn.Module], activation: type[nn.Module]) -> nn.Module:
    return nn.Sequential(*(part for layer in layers for part in (layer, activation())))[:-1]


def dense(work: Work, outputs: int) -> list[nn.Module]:
    return [nn.Linear(*sizes) for sizes in pairwise((4, *work.hidden, outputs))]


def ppo(work: Work) -> tuple[nn.Module, Callable[[], Tensor]]:
    actor, critic = (stack(dense(work, outputs), nn.Tanh) for outputs in (2, 1))
    observation, action = torch.rand(work.batch_size, 4), torch.randint(2, (work.batch_size, 1))
    behaviour, advantage, target = torch.randn(3, work.batch_size, 1)

    def loss() -> Tensor:
        log_probs = actor(observation).log_softmax(1)
        ratio = (log_probs.gather(1, action) - behaviour).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        return nn.functional.mse_loss(critic(observation), target) - gain + (log_probs.exp() * log_probs).mean() / 50

    return nn.ModuleList([actor, critic]), loss


def q_learning(work: Work) -> tuple[nn.Module, Callable[[], Tensor]]:
    if pixels := work.method == "ddqn":
        layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
        layers += [nn.Sequential(nn.Flatten(), nn.Linear(3136, 512)), nn.Linear(512, 4)]
    online = stack(layers if pixels else dense(work, 2), nn.ReLU)
    lagged, (before, after) = copy.deepcopy(online), torch.rand(2, work.batch_size, *((4, 84, 84) if pixels else (4,)))
    action, reward = torch.randint(2, (work.batch_size, 1)), torch.rand(work.batch_size, 1)

    def loss() -> Tensor:
        with torch.no_grad():
            values = lagged(after)
            target = reward + 0.99 * values.gather(1, (online(after) if pixels else values).argmax(1, True))
        return nn.functional.huber_loss(online(before).gather(1, action), target)

    return online, loss
