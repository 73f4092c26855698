"""Rejax's side: gymnax's environment, the acting and the updates as one JAX program.

Its DQN is changed so as to do the same work: it takes an update after several steps of one environment, and samples
with replacement. Its own sampler ranks the whole buffer for each batch, which is three times as slow.
"""

import warnings

import jax
import rejax
from log import Log
from work import BUFFER_SIZE, PPO_EPOCHS, Work

PARTS = 20  # of a run, each of which is one call


def ppo(work: Work, shared: dict):
    algorithm = rejax.PPO.create(
        agent_kwargs={"hidden_layer_sizes": work.hidden, "activation": "tanh"},
        num_steps=work.rollout_steps,
        num_minibatches=work.num_envs * work.rollout_steps // work.batch_size,
        num_epochs=PPO_EPOCHS,
        ent_coef=0.01,
        max_grad_norm=0.5,
        normalize_rewards=True,
        **shared,
    )
    return algorithm, algorithm.train_iteration


def dqn(work: Work, shared: dict):
    algorithm = rejax.DQN.create(
        agent_kwargs={"activation": "relu"},  # its layers are always 64 and 64
        batch_size=work.batch_size,
        fill_buffer=work.warmup_frames,
        buffer_size=BUFFER_SIZE,
        ddqn=False,
        target_update_freq=int(work.target_every / work.updates_per_frame),
        polyak=0.0,
        exploration_fraction=0.2,
        max_grad_norm=10,
        **shared,
    )

    def act(state, _):
        is_warming_up = state.global_step < work.warmup_frames
        return algorithm.collect_transitions(state, algorithm.epsilon_schedule(state.global_step), is_warming_up)

    def learn(state, key):
        rows = jax.random.randint(key, (work.batch_size,), 0, state.replay_buffer.num_entries)
        batch = jax.tree.map(lambda column: column[rows], state.replay_buffer.data)
        scaled = {
            name: algorithm.normalize_obs(state.obs_rms_state, getattr(batch, name)) for name in ("obs", "next_obs")
        }
        return algorithm.update(state, batch._replace(**scaled)).q_ts

    def cycle(start):
        state, steps = jax.lax.scan(act, start, None, work.rollout_steps)
        rng, key = jax.random.split(state.rng)
        state = state.replace(rng=rng, replay_buffer=state.replay_buffer.extend(jax.tree.map(lambda x: x[:, 0], steps)))
        online = jax.lax.cond(state.global_step > work.warmup_frames, lambda: learn(state, key), lambda: state.q_ts)
        frames = state.global_step, start.global_step
        target = algorithm.maybe_update_target_params(online.params, state.q_target_params, *frames)
        return state.replace(q_ts=online, q_target_params=target)

    return algorithm, cycle


def run(work: Work, seed: int, threads: int, log: Log) -> dict[str, float]:
    warnings.filterwarnings("ignore", "Explicitly requested dtype")
    shared = {"env": work.env.removeprefix("lightrl/"), "num_envs": work.num_envs, "learning_rate": work.lr}
    shared |= {"total_timesteps": work.frames, "normalize_observations": True}
    algorithm, cycle = (ppo if work.method == "ppo" else dqn)(work, shared)
    cycles = work.frames // (PARTS * work.num_envs * work.rollout_steps)

    def part(state):
        return jax.lax.fori_loop(0, cycles, lambda _, each: cycle(each), state)

    state = algorithm.init_state(jax.random.PRNGKey(seed))
    state = jax.tree.map(lambda x, kind: jax.numpy.asarray(x, kind.dtype), state, jax.eval_shape(part, state))
    jax.clear_caches()  # so that tracing counts as building
    started = log.seconds()
    compiled = jax.jit(part).lower(state).compile()
    log.figures["build_seconds"] = log.seconds() - started
    for _ in range(PARTS):
        state = compiled(state)
        log.collected(int(state.global_step))
    return log.conclude(lambda: float(algorithm.eval_callback(algorithm, state, jax.random.PRNGKey(seed))[1].mean()))
