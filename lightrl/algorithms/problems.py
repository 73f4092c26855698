"""What a method is trained on, and how it is judged: the task, its spaces, the budget and the score."""

from contextlib import closing
from typing import Any

from lightrl.aliases import Results
from lightrl.envs.factory import Env, Task
from lightrl.envs.layers import statistics_notices
from lightrl.envs.spaces import Spaces
from lightrl.runtime import notes
from lightrl.runtime.seeding import fork_rng
from lightrl.storage.checkpoint import Checkpoint


class Problem:
    """One agent in an environment. Teams, data sets, examples and functions each have a subclass."""

    def __init__(self, algorithm: Any) -> None:
        self.algorithm = algorithm

    def task(self, env: Any) -> Any:
        """The `Task` that the Engine's `env` argument names."""
        return Env.of(env)

    def infer_spaces(self, task: Any, eval_task: Task | None = None) -> tuple[Any, int | None]:
        """What `build` is to be given, and the number of environments if the task always makes the same."""
        algorithm = self.algorithm
        with fork_rng(0), closing(task.probe(algorithm.spaces)) as envs:
            envs.read_like(algorithm._as_read(envs.spaces, whole=True) if algorithm._acts else None).reset(0)
            for notice in statistics_notices(envs.layers()):
                notes.warn(notice, notice)
            return envs.spaces, envs.num_envs if envs.size_is_fixed else None

    def stored_spaces(self, checkpoint: Checkpoint) -> Any:
        return Spaces.from_plain(checkpoint.spaces)

    def describe_spaces(self) -> str:
        return str(self.algorithm.spaces)

    def budget(self, task: Any, frames: int | None, resumed: Checkpoint | None) -> int:
        """From the Engine's `frames`."""
        return frames or (self.algorithm.default_frames if resumed is None else self.algorithm.clock.budget)

    def score(self, results: Results) -> float:
        """The number by which the best evaluation is chosen: the higher, the better."""
        return results["return_mean"]
