"""A3C as it is usually written, for comparison: one environment a process, one step at a time, shared RMSprop."""

import time

import torch
import torch.multiprocessing as mp
from torch import nn

from lightrl.envs.harlow import Harlow

GAMMA, STEPS, UNITS = 0.91, 20, 256


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(9, 64), nn.ReLU(), nn.Linear(64, 128), nn.ReLU())
        self.core = nn.LSTMCell(128 + 3, UNITS)
        self.policy, self.value = nn.Linear(UNITS, 2), nn.Linear(UNITS, 1)

    def forward(self, observation, feedback, state):
        state = self.core(torch.cat([self.encoder(torch.as_tensor(observation)), torch.tensor(feedback)]), state)
        return self.policy(state[0]).log_softmax(-1), self.value(state[0])[0], state


def work(index, shared, optimizer, frames, running):
    torch.set_num_threads(1)
    torch.manual_seed(index)
    local, env = Network(), Harlow()
    observation, feedback, state = env.reset(seed=index)[0], [0.0] * 3, None
    while running.value:
        local.load_state_dict(shared.state_dict())
        steps = []
        for _ in range(STEPS):
            log_probs, value, state = local(observation, feedback, state)
            action = log_probs.exp().multinomial(1).item()
            observation, reward, terminated, truncated, _ = env.step(action)
            feedback = [1.0 - action, float(action), reward]
            steps.append((log_probs[action], -(log_probs.exp() * log_probs).sum(), value, reward))
            if terminated or truncated:
                break
        with torch.no_grad():
            target = 0.0 if terminated else local(observation, feedback, state)[1].item()
        loss = 0.0
        for log_prob, entropy, value, reward in reversed(steps):
            target = reward + GAMMA * target
            loss = loss - log_prob * (target - value.item()) + 0.2 * (target - value) ** 2 - 0.001 * entropy
        local.zero_grad()
        loss.backward()
        for ours, theirs in zip(local.parameters(), shared.parameters(), strict=True):
            theirs.grad = ours.grad
        optimizer.step()
        frames[index] += len(steps)
        state = tuple(part.detach() for part in state)
        if terminated or truncated:
            observation, feedback, state = env.reset()[0], [0.0] * 3, None


def frames_per_second(workers: int, seconds: float) -> float:
    """Steady, once every worker has started."""
    context, shared = mp.get_context("spawn"), Network().share_memory()
    optimizer = torch.optim.RMSprop(shared.parameters(), lr=7.5e-4)
    for parameter in shared.parameters():
        state = {"step": torch.zeros(()), "square_avg": torch.zeros_like(parameter)}
        optimizer.state[parameter] = {name: tensor.share_memory_() for name, tensor in state.items()}
    frames, running = context.RawArray("q", workers), context.RawValue("b", 1)
    processes = [context.Process(target=work, args=(i, shared, optimizer, frames, running)) for i in range(workers)]
    for process in processes:
        process.start()
    try:
        while min(frames) < 200:
            if not all(process.is_alive() for process in processes):
                raise RuntimeError("A worker of the plain loop died")
            time.sleep(0.1)
        before, started = sum(frames), time.perf_counter()
        time.sleep(seconds)
        return (sum(frames) - before) / (time.perf_counter() - started)
    finally:
        running.value = 0
        for process in processes:
            process.join()
