"""Building C into libraries in the background, and keeping them for later runs."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

from lightrl.errors import Untraceable
from lightrl.runtime import machine

COMPILER = "g++" if sys.platform == "linux" else "clang++"
_FLAGS = (
    *("-O2", "-shared", "-fwrapv", "-fno-math-errno", "-fno-trapping-math"),
    *("-fno-builtin-sinf", "-fno-builtin-cosf"),  # or they are joined into one that has no form for vectors
    "--param=vect-epilogues-nomask=0",  # which would take a fifth of the time to build
    "-mcpu=native" if platform.machine().lower() in ("arm64", "aarch64") else "-march=native",
    *(() if sys.platform == "win32" else ("-fPIC",)),
)
_FROM_STDIN = ("-x", "c", "-", *(() if sys.platform == "win32" else ("-lm",)))


@cache
def _workshop(process: int) -> tuple[ThreadPoolExecutor, dict[Path, Future[ctypes.CDLL]]]:
    """The builders and what they were asked for. A forked process lacks its parent's threads."""
    return ThreadPoolExecutor(machine.cores()), {}


def _compiler() -> str:
    return os.environ.get("CXX", COMPILER)


def has_compiler() -> bool:
    return shutil.which(_compiler()) is not None


def build(source: str, *flags: str) -> Future[ctypes.CDLL]:
    """Threads are those of torch's own OpenMP, which is GCC's on Linux."""
    has_threads = sys.platform == "linux" and "clang" not in _compiler()
    command = [_compiler(), *_FLAGS, "-fopenmp" if has_threads else "-fopenmp-simd", *flags, *_FROM_STDIN]
    request = repr((source, command, platform.libc_ver(), dict(torch.cpu.get_capabilities())))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lightrl", "graphs")
    path = folder / f"{hashlib.sha256(request.encode()).hexdigest()[:32]}.so"
    builders, libraries = _workshop(os.getpid())
    if path not in libraries or (libraries[path].done() and libraries[path].exception()):
        libraries[path] = builders.submit(_load, source, command, path)
    return libraries[path]


def build_runtime() -> Future[ctypes.CDLL]:
    return build(text_of("runtime.c"))


@cache
def text_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _load(source: str, command: list[str], path: Path) -> ctypes.CDLL:
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = os.path.join(scratch, path.name)
            command = [*command, "-o", draft]
            ended = subprocess.run(command, input=source, capture_output=True, text=True, start_new_session=True)
            if ended.returncode:
                errors = [line for line in ended.stderr.splitlines() if "error" in line.lower()]
                raise Untraceable(f"compiling it failed ({errors[0][:200] if errors else ended.returncode})")
            os.replace(draft, path)
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        path.unlink(missing_ok=True)  # so that the next run builds it again
        raise
