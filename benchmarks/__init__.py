"""Speed benchmarks. Each reports a ratio to a baseline (its peer) measured in the same run.

`docs/performance.md` has the commands.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # peers load ONNX Runtime themselves
