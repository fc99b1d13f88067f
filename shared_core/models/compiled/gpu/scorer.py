"""`CudaScorer`: a program on a GPU, with the encoding before it and the probabilities after it."""

from collections.abc import Callable
from operator import call
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.api.settings import Settings
from shared_core.models.compiled.gpu.program import GpuProgram, Workspace
from shared_core.models.compiled.listing import Listing
from shared_core.models.outputs import ModelOutputs
from shared_core.native.arrays import Matrix, Rows, Scores
from shared_core.stages.batch import Batch
from shared_core.stages.encode.encoder import NumberEncoder
from shared_core.system.cpus import threads_for
from shared_core.system.thread_pool import ThreadPool
from shared_core.system.timeouts import AdaptiveTimeout, HangError, TimeoutWorker

BYTES_WORTH_A_THREAD = 1 << 20
MAX_THREADS = 5
"""Writing is bound by memory, and each further thread takes time to wake."""
ROWS_PER_UNIT_OF_TIMEOUT = 256
"""The timeout is learned from single rows, and this many take a GPU about as long as one."""


class CudaScorer:
    """Scores rows on a GPU. Concurrent callers share the model, and each has its own stream.

    A GPU call cannot be stopped, so it runs on a worker thread that its caller can abandon.
    """

    def __init__(
        self, encoder: NumberEncoder, listing: Listing, outputs: ModelOutputs, settings: Settings
    ) -> None:
        self._encoder, self._outputs = encoder, outputs
        self._program = GpuProgram(listing, settings.device)
        self.max_rows = self._program.max_rows
        self._threads = min(threads_for(settings), MAX_THREADS)
        self._pool = ThreadPool("laya-score", max(self._threads - 1, 1))
        self._timeout = AdaptiveTimeout(settings.hang_ms / 1000)
        self._idle: list[tuple[TimeoutWorker, Workspace]] = []
        self._hung: list[tuple[TimeoutWorker, Workspace]] = []

    def __call__(self, batch: Batch, rows: Rows) -> Scores:
        def encode(first_row: int, out: Matrix) -> None:
            self._encoder.write(batch, rows[first_row : first_row + len(out)], out)

        return self._outputs.scores(self._run(len(rows), encode), len(rows))

    def run_on_matrix(self, matrix: NDArray[Any]) -> Scores:
        """Return the program's output for its whole input."""
        return self._run(len(matrix), lambda first, out: np.copyto(out, matrix[first:][: len(out)]))

    def _run(self, rows: int, write: Callable[[int, Matrix], None]) -> Scores:
        """Run the program. `write(first_row, out)` fills `out` with the input from that row on."""
        try:  # a worker that hung is taken first, so that every call fails until it has returned
            worker, workspace = (self._hung or self._idle).pop()
        except IndexError:
            worker, workspace = TimeoutWorker(call, _size, self._timeout), Workspace(self._program)
        parts, pool = [], self._idle
        try:
            for first in range(0, rows, self.max_rows):
                if not workspace.has_room(count := min(self.max_rows, rows - first)):
                    worker(workspace.reserve, count)
                self._write_on_threads(write, first, workspace.input[:count])
                parts.append(worker(workspace.run, count))
        except HangError:
            pool = self._hung
            raise
        finally:
            pool.append((worker, workspace))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _write_on_threads(
        self, write: Callable[[int, Matrix], None], first_row: int, out: Matrix
    ) -> None:
        """Share out the writing of a large input, which would take longer than the GPU's work."""
        threads = min(max(out.nbytes // BYTES_WORTH_A_THREAD, 1), self._threads)
        size = -(-len(out) // threads)
        starts = range(0, len(out), size)
        self._pool.share(lambda n: write(first_row + n, out[n : n + size]), starts, threads)


def _size(_: object, rows: int) -> float:
    return rows / ROWS_PER_UNIT_OF_TIMEOUT
