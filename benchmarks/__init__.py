"""Speed, as ratios beside a peer in one run. `docs/performance.md` has the commands."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # peers load ONNX Runtime themselves
