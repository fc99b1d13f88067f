"""A thread pool that keeps working in a forked child."""

from concurrent.futures import ThreadPoolExecutor

from shared_core.system import forks


class ThreadPool:
    """Offers `ThreadPoolExecutor.submit`. A fork loses the threads, so a child gets a new pool."""

    def __init__(self, name: str, threads: int) -> None:
        self._name, self._threads = name, threads
        self._create()
        forks.reset_in_child(self._create)

    def _create(self) -> None:
        self.submit = ThreadPoolExecutor(self._threads, self._name).submit
