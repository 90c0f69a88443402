"""Keeps an object in another process, which is replaced when it crashes or hangs."""

import gc
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from typing import Any

MOST_DEFAULT_JOBS = 8  # each holds JAX, torch and perhaps a CUDA context
# Compilers keep every kernel that they have made, so a worker is replaced once it has grown by this much. Its first
# calls do not count, since they load libraries and open the GPU.
MOST_GROWTH, WARM_UP_CALLS = 2**30, 30

# A fork server imports JAX and torch once for all workers. Apple's frameworks do not survive a fork.
_FORKS = sys.platform == "linux"
_CONTEXT: Any = multiprocessing.get_context("forkserver" if _FORKS else "spawn")


class WorkerLost(Exception):
    """The process ended in the middle of a call."""


class WorkerHung(WorkerLost):
    """The process was killed for giving no answer in time."""


def default_jobs() -> int:
    return min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, MOST_DEFAULT_JOBS)


def start_importing() -> None:
    """Have the workers' slow imports run beside the caller's own."""
    if _FORKS:
        _CONTEXT.set_forkserver_preload(["lowbit.conformance.runner"])
        resource_tracker.ensure_running()  # this unblocks signals, so it goes first
        # The server inherits the mask, which keeps Ctrl-C from interrupting its imports.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class InProcess:
    """A worker without the process, for debuggers and for objects that cannot be pickled."""

    running, bloated = True, False

    def __init__(self, make: Callable[[], Any]) -> None:
        self._subject = make()

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        return getattr(self._subject, method)(*arguments)

    def stop(self) -> None:
        pass

    def close(self) -> None:
        pass


class Worker:
    """Calls methods of what `make` returns. The process starts with the first call, and again after it is lost.

    `environment` holds defaults for the variables that the user has not set.
    """

    def __init__(self, make: Callable[[], Any], environment: dict[str, str]) -> None:
        self._make, self._environment, self._closed, self._lock = make, environment, False, threading.Lock()
        self._process: Any = None
        self.bloated = False

    @property
    def running(self) -> bool:
        return self._process is not None

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Raises WorkerLost, or the method's own ValueError or OSError, or a RuntimeError with its traceback."""
        self._start()
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(timeout):
                self.stop()
                raise WorkerHung(f"no answer after {timeout:g} s")
            answer, error, self.bloated = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerLost(_describe_exit(self.stop(grace=1))) from None
        if error is not None:
            raise error
        return answer

    def stop(self, grace: float = 0) -> int:
        """End the process, and give its exit code."""
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return 0
            process.join(grace)
            process.kill()
            process.join()
            return process.exitcode

    def close(self) -> None:
        """Stop for good. Any thread may call this."""
        self._closed = True
        self.stop()

    def _start(self) -> None:
        with self._lock:
            if self._closed:
                raise WorkerLost("the run has ended")
            if self._process is None:
                start_importing()
                self._pipe, theirs = _CONTEXT.Pipe()
                process = _CONTEXT.Process(target=_serve, args=(self._make, self._environment, theirs))
                process.start()
                self._process = process
                theirs.close()


def _describe_exit(code: int) -> str:
    if code < 0:
        return f"the process was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"the process exited with status {code}"


def _serve(make: Callable[[], Any], environment: dict[str, str], pipe: Connection) -> None:
    import torch

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update({"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **environment, **os.environ})
    torch.set_num_threads(1)
    gc.freeze()  # tracing starts many collections, and each would walk all that JAX and torch have imported
    subject, warm = None, 0
    for calls in itertools.count():
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            subject = subject or make()
            reply: tuple[Any, Exception | None] = getattr(subject, method)(*arguments), None
        except Exception as error:
            about_input = type(error) is ValueError or isinstance(error, OSError)
            reply = None, error if about_input else RuntimeError(traceback.format_exc())
        sys.stdout.flush()  # a kernel's prints would be lost when the process is killed
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        warm = peak if calls < WARM_UP_CALLS else warm
        pipe.send((*reply, peak - warm > MOST_GROWTH))


def _end_with_parent() -> None:
    """A kernel that hangs must not outlive a run that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
