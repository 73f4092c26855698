"""Many cycles of acting, storing, sampling and learning in one call, for Q-learning on a FunctionalEnv.

With rollouts of a few frames, even the Python between the graphs would be most of a run. So what it would hand them is
worked out ahead, and their calls are joined. The results are the same to the bit.
"""

from fractions import Fraction
from typing import Any

import numpy as np

from lightrl.collect.compiled_collector import CompiledCollector
from lightrl.collect.episodes import Episode
from lightrl.collect.source import Source
from lightrl.fast.native.calls import Calls, Feeds

_MOST_CYCLES = 256  # in one call, after which a signal is seen


def take_cycles(algorithm: Any, source: Source, most_frames: float, most_updates: int) -> list[Episode]:
    """As many as fit, if the last cycle ran wholly in graphs and the next are like it. Returns the episodes."""
    collector, updater = getattr(source, "collector", None), algorithm.updater
    if not isinstance(collector, CompiledCollector) or not (collector.is_functional and collector.graphs):
        return []
    frames = collector.envs.num_envs * collector.plan.steps
    updates = frames * Fraction(algorithm.updates_per_frame)  # whole only if every cycle has as many
    count = int(min(most_frames // frames, most_updates // updates, _MOST_CYCLES))
    if updates.denominator > 1 or count < 2 or updater.schedulers or algorithm.clock.frames < algorithm.warmup_frames:
        return []
    if len(set(algorithm.replay.storage.written.tolist())) > 1:
        return []
    stepping, sealed = collector.graphs[0], updater.graphs.sealed
    own = [sealed(step, collector.lasting) for step in (algorithm._measure, algorithm._store_on_tensors)]
    own.append(learning := sealed(algorithm._gradient_step, algorithm._traced_replay))
    if None in own or learning.noise_tables or not (stepping.draws_at_once and stepping.is_sealed()):
        return []
    graphs = [*collector.graphs, *own]
    if updater.cycles is None or (updater.cycles.graphs, updater.cycles.updates) != (graphs, updates):
        updater.cycles = _Cycles(algorithm, collector, graphs, int(updates))
    return updater.cycles.run(count)


class _Cycles:
    """`updates` counts those of one cycle."""

    def __init__(self, algorithm: Any, collector: CompiledCollector, graphs: list[Any], updates: int) -> None:
        self._algorithm, self._collector, self.graphs, self.updates = algorithm, collector, graphs, updates
        stepping, finishing, measuring, storing, learning = graphs
        self._feeds = feeds = Feeds(_MOST_CYCLES)
        policy, scalars = algorithm.policy, [each for each, _ in learning.tracer.scalars.values()]
        acting = [*map(feeds.feed, (*stepping.noise_tables, policy.progress, policy.rates, finishing.version))]
        acting += [*stepping.runnable.calls * stepping.times, *finishing.runnable.calls]
        acting.append(feeds.stop_at_any(finishing.runnable.outputs[0]))
        rest = [*measuring.runnable.calls, *storing.runnable.calls]
        rest += map(feeds.feed, (algorithm.replay.storage.written, *scalars))
        for _ in range(updates):
            rest += [feeds.feed(learning.rows), *learning.runnable.calls]
        rest.append(feeds.end_pass())
        self._whole, self._rest = Calls(acting + rest), Calls(rest)

    def run(self, count: int) -> list[Episode]:
        """Moves the clock too. Returns the episodes that ended."""
        clock, collector, done, episodes = self._algorithm.clock, self._collector, self._feeds.count, []
        frames, updates, steps, length = clock.frames, clock.updates, collector.steps_taken, collector.plan.steps
        self._plan(count)
        done[0] = 0
        try:
            while not self._whole.run(count - int(done[0])):  # it stops after a rollout that has news
                collector.steps_taken = steps + int(done[0]) * length
                episodes += collector.take_news()
                self._rest.run(1)
        finally:
            collector.steps_taken = steps + int(done[0]) * length
            clock.frames = frames + int(done[0]) * length * collector.envs.num_envs
            clock.updates = updates + int(done[0]) * self.updates
        self._algorithm.set_exploration()
        return episodes

    def _plan(self, count: int) -> None:
        """Notes what the graphs would be given in each cycle."""
        algorithm, collector, (stepping, *_, learning) = self._algorithm, self._collector, self.graphs
        clock, replay, steps, cycles = algorithm.clock, algorithm.replay, collector.plan.steps, np.arange(count)
        frames, progress, scalars = steps * collector.envs.num_envs, np.zeros(count, np.float32), []
        for cycle in range(count):
            progress[cycle] = algorithm._exploring_progress
            clock.frames += frames
            scalars.append(learning.scalars())
        written = replay.storage.written + steps * (1 + cycles[:, None])
        slots = replay.sampler.draw_ahead(self.updates * learning.rows.numel(), written[:, 0])
        planned = [
            *stepping.noise_for(count),
            progress,
            list(map(algorithm.policy._rates_at, progress.tolist())),
            clock.updates + self.updates * cycles,
            written,
            *zip(*scalars, strict=True),
            *np.hsplit(slots, self.updates),
        ]
        for rows, values in zip(self._feeds.tables, planned, strict=True):
            rows[:count] = np.reshape(values, rows[:count].shape)
