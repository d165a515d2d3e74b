"""Runs calls of reward functions, each with a time limit: here, on an event loop, or in worker processes."""

import asyncio
import functools
import inspect
import math
import queue
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from vla_rl.children import IMPORT_SECONDS, Child
from vla_rl.errors import UserError
from vla_rl.rewards.functions import Function, Job, Result


class _Hung(BaseException):
    """No `Exception`, which the function might catch."""


def _hung(seconds: float) -> Result:
    return Result(error=f"hung for more than rewards.timeout={seconds:g} seconds")


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole process: clients that a function keeps are bound to it."""
    return asyncio.new_event_loop()


def _await(awaitable: Any) -> Any:
    """A notebook's cell runs inside a loop already, and a thread can run only one."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_loop().run_until_complete, awaitable).result()
    return _loop().run_until_complete(awaitable)


def run(function: Function, job: Job) -> Result:
    result, returned = Result(), None
    with function.guarded(job, result):
        returned = function.begin(job, result)
        returned = _await(returned) if inspect.isawaitable(returned) else returned
    return function.finish(job, result, returned)


def run_here(function: Function, job: Job, seconds: float) -> Result:
    with suppress(_Hung), _time_limit(seconds):
        return run(function, job)
    return _hung(seconds)


def run_together(calls: Sequence[tuple[Function, Job]], seconds: float, most: int) -> list[Result]:
    """Async functions, `most` at once."""
    if not calls:
        return []
    results, places = [_hung(seconds) for _ in calls], asyncio.Semaphore(most)

    async def one(index: int, function: Function, job: Job) -> None:
        result, returned = Result(), None
        async with places:
            with suppress(TimeoutError, _Hung):
                async with asyncio.timeout(seconds):
                    with function.guarded(job, result):
                        returned = await function.begin(job, result)
                results[index] = function.finish(job, result, returned)

    tasks = [_loop().create_task(one(index, *call)) for index, call in enumerate(calls)]
    try:
        # A function that blocks keeps the loop from ending it.
        with suppress(_Hung), _time_limit(seconds * (math.ceil(len(calls) / most) + 1)):
            for task in tasks:
                _await(task)
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # The first one is raised. asyncio would print the others.
        _await(asyncio.sleep(0))
    return results


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """By a signal other than SIGALRM, which math-verify uses. Only the main thread can be interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    done, main = threading.Event(), threading.get_ident()

    def interrupt(*_: Any) -> None:
        if not done.is_set():
            raise _Hung

    def watch() -> None:
        while not done.wait(seconds):
            signal.pthread_kill(main, signal.SIGVTALRM)

    previous, watcher = signal.signal(signal.SIGVTALRM, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)


class Workers:
    """Processes that start when they are first needed. One that hangs or dies costs one call, and is replaced."""

    def __init__(self, count: int, functions: Sequence[Function], seconds: float) -> None:
        self._labels, self._seconds = {function.name: function.label for function in functions}, seconds
        self._threads = ThreadPoolExecutor(count)
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._children: set[Child] = set()
        self._closed = False

    def submit(self, job: Job) -> Future[Result]:
        return self._threads.submit(self._run, job)

    def _run(self, job: Job) -> Result:
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = self._start()
        try:
            child.connection.send(job)
            if child.connection.poll(self._seconds):
                answer = child.connection.recv()
                self._idle.put(child)
                if isinstance(answer, str):
                    raise UserError(answer)
                return answer
            self._stop(child, 0)
            return _hung(self._seconds)
        except (EOFError, OSError):
            return Result(error=f"ended its process with exit code {self._stop(child, 1)}")

    def _start(self) -> Child:
        self._children.add(child := Child(serve, ""))
        if self._closed:  # Too late for `close` to have seen it.
            child.kill()
        with suppress(EOFError, OSError):
            child.connection.send(self._labels)
            if child.connection.poll(IMPORT_SECONDS):
                child.connection.recv()
                return child
        raise UserError(f"A reward's worker did not start (exit code {self._stop(child, 1)}). Try rewards.workers=0.")

    def _stop(self, child: Child, patience: float) -> int:
        self._children.discard(child)
        return child.stop(patience)

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in list(self._children):
            child.kill()
        self._threads.shutdown()
        for child in list(self._children):
            self._stop(child, 0)


def serve(connection: Connection, _: str) -> None:
    """Send None when ready, and then a `Result` for each job, or the text of a user's mistake."""
    functions = {name: Function(name, label) for name, label in connection.recv().items()}
    connection.send(None)
    while True:
        job = connection.recv()
        try:
            connection.send(run(functions[job.function], job))
        except UserError as error:
            connection.send(str(error))
