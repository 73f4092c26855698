"""One run in a process of its own: `contender.py LIBRARY LINE SEED THREADS LAUNCHED [FRAMES]`."""

import json
import sys
from dataclasses import replace
from importlib import import_module

from log import Log
from work import LINES

if __name__ == "__main__":
    library, line, seed, threads, launched, *frames = sys.argv[1:]
    work = replace(LINES[line], frames=int(frames[0]), episodes=0, goal=None) if frames else LINES[line]
    log = Log(work, float(launched))
    print(json.dumps(import_module(f"with_{library}").run(work, int(seed), int(threads), log)))
