"""A stock torchrl loop: its own collector, advantage estimator and PPO loss."""

import gymnasium as gym
import torch
from log import Log
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, RewardSum, TransformedEnv
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from work import PPO_EPOCHS, Work


def run(work: Work, seed: int, threads: int, log: Log) -> dict[str, float]:
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    vector = gym.make_vec(work.env, work.num_envs, "sync", {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP})
    env = GymWrapper(vector, categorical_action_encoding=True)
    env = env if work.method == "collect" else TransformedEnv(env, RewardSum())
    env.set_seed(seed)
    inputs, actions = vector.single_observation_space.shape[0], int(vector.single_action_space.n)
    network = MLP(inputs, actions, num_cells=work.hidden)
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(inputs, 1, num_cells=work.hidden), ["observation"])
    estimate = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    loss = ClipPPOLoss(actor, critic, critic_coeff=0.5, loss_critic_type="l2", normalize_advantage=True)
    optimizer = torch.optim.Adam(loss.parameters(), work.lr, eps=1e-5)

    frames = 0
    for rollout in Collector(env, actor, frames_per_batch=work.num_envs * work.rollout_steps, total_frames=work.frames):
        log.collected(frames := frames + rollout.numel())
        if work.method == "collect":
            continue
        for total_reward in rollout["next", "episode_reward"][rollout["next", "done"]].tolist():
            log.episode(total_reward)
        with torch.no_grad():
            steps = estimate(rollout).reshape(-1)
        for _ in range(PPO_EPOCHS):
            for minibatch in steps[torch.randperm(len(steps))].split(work.batch_size):
                terms = loss(minibatch)
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
    return log.conclude(None if work.method == "collect" else lambda: greedy_return(network, work, seed))


@torch.no_grad()
def greedy_return(network: torch.nn.Module, work: Work, seed: int) -> float:
    env, total = gym.make(work.env), 0.0
    for episode in range(work.episodes):
        (observation, _), ended = env.reset(seed=10_000 + 100 * seed + episode), False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(int(network(torch.tensor(observation)).argmax()))
            total, ended = total + reward, terminated or truncated
    return total / work.episodes
