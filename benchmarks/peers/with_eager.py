"""lightrl with `compile=False`."""

from dataclasses import replace

import with_lightrl
from log import Log
from work import Work


def run(work: Work, seed: int, threads: int, log: Log) -> dict[str, float]:
    return with_lightrl.run(replace(work, compiled=False), seed, threads, log)
