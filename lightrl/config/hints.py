"""What to say of a setting that does not exist. Many are Stable-Baselines3's names, or belong to another part."""

from collections.abc import Collection

from lightrl.errors import on_command_line, suggest

# Ours for each of theirs. The first that the method has is meant.
_SETTINGS = {
    "learning_rate": ("lr",),
    "n_steps": ("rollout_steps", "n_step"),
    "n_epochs": ("epochs",),
    "clip_range": ("clip",),
    "clip_range_vf": ("value_clip",),
    "ent_coef": ("entropy_cost", "temperature"),
    "vf_coef": ("value_cost",),
    "normalize_advantage": ("normalize_advantages",),
    "learning_starts": ("warmup_frames",),
    "train_freq": ("updates_per_frame",),
    "gradient_steps": ("updates_per_frame",),
    "target_update_interval": ("target_every", "tau"),
    "exploration_fraction": ("exploration",),
    "exploration_initial_eps": ("exploration",),
    "exploration_final_eps": ("exploration",),
    "action_noise": ("exploration_noise", "exploration"),
    "use_sde": ("exploration",),
    "sde_sample_freq": ("exploration",),
    "target_policy_noise": ("target_noise",),
    "top_quantiles_to_drop_per_net": ("dropped_quantiles",),
    "n_quantiles": ("quantiles",),
    "net_arch": ("hidden",),
    "activation_fn": ("activation",),
    "features_extractor_class": ("encoder",),
    "features_extractor_kwargs": ("encoder",),
    "lstm_hidden_size": ("core_size",),
    "log_std_init": ("initial_std",),
    "optimizer_class": ("optimizer",),
    "optimizer_kwargs": ("optimizer",),
    "use_rms_prop": ("optimizer",),
    "rms_prop_eps": ("optimizer_eps",),
    "norm_obs": ("normalize_observations",),
    "norm_reward": ("normalize_rewards",),
    "n_stack": ("frame_stack",),
}
_ENGINES = {
    "device": "accelerator",
    "n_envs": "num_envs",
    "total_timesteps": "frames",
    "n_timesteps": "frames",
    "tensorboard_log": "tensorboard",
    "verbose": "console",
    "callback": "callbacks",
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes",
    "save_freq": "checkpoint_every",
    "log_interval": "log_every",
    **{name: name for name in ("frames", "seed", "num_envs", "workers", "accelerator", "eval_every", "eval_episodes")},
}
_OTHERWISE = {
    "policy": "The networks follow the observation space. hidden, encoder and core shape them.",
    "policy_kwargs": "Give the network's settings directly: hidden, activation, encoder and optimizer.",
    "env": "The environment goes to the Engine, as in Engine().fit(algorithm, env).",
    "replay_buffer_class": "For goals set hindsight=True, and for a buffer of your own override make_replay.",
    "replay_buffer_kwargs": "For goals set hindsight=True, and for a buffer of your own override make_replay.",
    "optimize_memory_usage": "Replay always stores each frame once.",
    "n_critics": "Set critic_count on a subclass.",
}


def suggest_setting(name: str, known: Collection[str]) -> str:
    """A sentence for a `name` that is not among the `known` settings of some part."""
    for ours in (*_SETTINGS.get(name, ()), _ENGINES.get(name)):
        if ours in known:
            return f"Stable-Baselines3's {name} is {ours!r} here."
    if name in _ENGINES:
        way = f"engine.{_ENGINES[name]}" if on_command_line.get() else f"Engine({_ENGINES[name]}=...)"
        return f"That is the Engine's to say: set {way}."
    if name in _SETTINGS:
        return f"That is Stable-Baselines3's name for {_SETTINGS[name][0]!r}, a setting of the methods that use it."
    return _OTHERWISE.get(name) or suggest(name, known)
