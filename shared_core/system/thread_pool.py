"""A thread pool that keeps working in a forked child."""

from concurrent.futures import ThreadPoolExecutor

from shared_core.system import forks


class ThreadPool:
    """`submit` is that of a `ThreadPoolExecutor`. A child gets a new one, as it has no threads."""

    def __init__(self, name: str, threads: int) -> None:
        self._name, self._threads = name, threads
        self._create()
        forks.reset_in_child(self._create)

    def _create(self) -> None:
        self.submit = ThreadPoolExecutor(self._threads, self._name).submit
