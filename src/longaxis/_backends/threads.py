"""The worker threads, and the BLAS thread limits that keep BLAS from competing with them."""

import contextvars
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext

from threadpoolctl import LibController, ThreadpoolController

from longaxis._resources import get_cpu_quota

# Factorizations of a lower order run no faster on several threads.
MIN_THREADED_ORDER = 900


@functools.cache
def _find_libraries(has_scipy: bool, is_per_thread: bool) -> list[LibController]:
    """Return the BLAS libraries whose limit applies to one thread, or else to the process.

    The search takes milliseconds, so it is repeated only once SciPy has loaded its own BLAS.
    """
    return [
        library
        for library in ThreadpoolController().select(user_api="blas").lib_controllers
        if is_per_thread
        == (library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp")
    ]


def _set_thread_limit(library: LibController, thread_count: int) -> None:
    # threadpoolctl ignores every thread but the first that set OpenBLAS's limit. The fit that
    # restores the limit is often not the one that lowered it.
    release = getattr(library, "clear_controlling_thread", lambda force: None)
    release(force=True)
    library.set_num_threads(thread_count)
    release(force=True)


class _BlasLimiter:
    """Holds BLAS to one thread while all active requests ask for that, then restores the limit."""

    def __init__(self, is_per_thread: bool) -> None:
        self.is_per_thread = is_per_thread
        self.lock = threading.RLock()
        self.requests: dict[object, bool] = {}
        self.saved_limits: dict[str, tuple[LibController, int]] = {}

    def get_user_limits(self) -> dict[str, tuple[LibController, int]]:
        libraries = _find_libraries("scipy.linalg" in sys.modules, self.is_per_thread)
        with self.lock:
            saved = self.saved_limits
            return {x.filepath: saved.get(x.filepath) or (x, x.num_threads) for x in libraries}

    def apply_requests(self) -> None:
        with self.lock:
            self.saved_limits = self.get_user_limits()
            requests = list(self.requests.values())
            for library, user_limit in self.saved_limits.values():
                if user_limit != 1:
                    _set_thread_limit(library, 1 if requests and all(requests) else user_limit)
            if not requests:
                self.saved_limits = {}


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.limiter = _BlasLimiter(is_per_thread=True)
        self.is_worker = False


_process_limiter = _BlasLimiter(is_per_thread=False)
_thread_state = _ThreadState()


@contextmanager
def _request_thread_limit(is_single: bool, *limiters: _BlasLimiter) -> Iterator[None]:
    token, has_scipy = object(), "scipy.linalg" in sys.modules
    limiters = tuple(x for x in limiters if _find_libraries(has_scipy, x.is_per_thread))

    def withdraw_request() -> None:
        for limiter in limiters:
            limiter.requests.pop(token, None)
            limiter.apply_requests()

    try:
        for limiter in limiters:
            limiter.requests[token] = is_single
            limiter.apply_requests()
        yield
    finally:
        try:
            withdraw_request()
        except KeyboardInterrupt:
            withdraw_request()
            raise


def limit_blas_threads() -> AbstractContextManager[None]:
    """Hold BLAS to one thread. Its idle threads spin, which would slow the workers."""
    return _request_thread_limit(True, _process_limiter, _thread_state.limiter)


def allow_blas_threads(order: int) -> AbstractContextManager[None]:
    """Restore the user's BLAS threads for a factorization of this order, if it gains from them."""
    if order < MIN_THREADED_ORDER or _thread_state.is_worker:
        return nullcontext()
    return _request_thread_limit(False, _process_limiter, _thread_state.limiter)


_get_cpu_quota = functools.cache(get_cpu_quota)


def get_thread_count() -> int:
    """Return the user's BLAS thread count, which joblib and OMP_NUM_THREADS set."""
    limits = _process_limiter.get_user_limits() | _thread_state.limiter.get_user_limits()
    count = min((limit for _, limit in limits.values() if limit), default=0)
    if not count:
        # The variable may list a count for each level of nesting, as in "4,2".
        outer_count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        count = (outer_count.isdigit() and int(outer_count)) or os.cpu_count() or 1
    return int(min(count, _get_cpu_quota()))


@functools.cache
def _get_pool(thread_count: int) -> ThreadPoolExecutor:
    def mark_worker() -> None:
        _thread_state.is_worker = True

    return ThreadPoolExecutor(thread_count, "longaxis", mark_worker)


def _run_on_worker[T, U](function: Callable[[T], U], item: T) -> U:
    with _request_thread_limit(True, _thread_state.limiter):
        return function(item)


def _submit_task[T, U](function: Callable[[T], U], item: T, thread_count: int) -> Future[U]:
    # The context carries NumPy's floating-point error settings.
    task = functools.partial(contextvars.copy_context().run, _run_on_worker, function, item)
    try:
        return _get_pool(thread_count).submit(task)
    except RuntimeError:
        # Executors accept no tasks once the main thread has exited.
        if threading.main_thread().is_alive() and not getattr(threading, "_SHUTTING_DOWN", False):
            raise
    future: Future[U] = Future()
    future.set_result(function(item))
    return future


def split_evenly(length: int, count: int) -> list[int]:
    """Return the bounds of at most `count` nonempty, nearly equal parts of range(length)."""
    count = min(count, length)
    return [length * i // count for i in range(count + 1)]


def map_in_order[T, U](
    function: Callable[[T], U], items: Iterable[T], thread_count: int
) -> Iterator[U]:
    """Map lazily on the workers. Item i starts only after item i - thread_count has ended."""
    # A worker that waited for other workers of its pool could deadlock.
    if thread_count == 1 or _thread_state.is_worker:
        yield from map(function, items)
        return
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            results = [pending.popleft().result()] if len(pending) == thread_count else []
            pending.append(_submit_task(function, item, thread_count))
            yield from results
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def reduce_tree[T](merge: Callable[[T, T], T], items: list[T], thread_count: int) -> T:
    """Merge neighboring items in parallel, level by level."""
    while len(items) > 1:
        pairs = list(zip(items[::2], items[1::2], strict=False))
        merged = map_in_order(lambda pair: merge(*pair), pairs, thread_count if pairs[1:] else 1)
        items = [*merged, *items[2 * len(pairs) :]]
    return items[0]


def _reset_after_fork() -> None:
    for limiter in (_process_limiter, _thread_state.limiter):
        limiter.lock = threading.RLock()
        limiter.requests.clear()
        if limiter.saved_limits:
            limiter.apply_requests()
    _get_pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
