"""What no trainer on these libraries could avoid: Q-learning's updates alone, or importing Lightning."""

import copy

import torch
from log import Log
from torch import nn
from work import Work


def run(work: Work, seed: int, threads: int, log: Log) -> dict[str, float]:
    """The updates are in plain torch on one fixed batch, with no environment, acting, replay or logging."""
    if work.method == "race":
        import lightning  # noqa: F401

        return {"startup_seconds": log.seconds(), "goal_seconds": log.seconds()}
    torch.set_num_threads(threads)
    if double := work.method == "ddqn":
        layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
        layers += [nn.Sequential(nn.Flatten(), nn.Linear(3136, 512)), nn.Linear(512, 4)]
    else:
        layers = [nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 2)]
    online = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1]
    lagged, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), work.lr, fused=True)
    before, after = torch.rand(2, work.batch_size, *((4, 84, 84) if double else (4,)))
    action, reward = torch.randint(2, (work.batch_size, 1)), torch.rand(work.batch_size, 1)
    for update in range(int(work.frames * work.updates_per_frame) // 4):
        with torch.no_grad():
            values = lagged(after)
            target = reward + 0.99 * values.gather(1, (online(after) if double else values).argmax(1, True))
        optimizer.zero_grad()
        nn.functional.huber_loss(online(before).gather(1, action), target).backward()
        nn.utils.clip_grad_norm_(online.parameters(), 10)
        optimizer.step()
        log.collected(work.warmup_frames + int(update / work.updates_per_frame))
    return log.conclude()
