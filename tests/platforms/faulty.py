"""A Python model with two rungs, for injecting faults from another process.

Write "raise", "nan", "hang", "slow" or "fatal" to the control file to break the first rung, or
"heavy" to slow down both. "fatal" breaks one process for good, as a CUDA error can.
"""

import os
import time
from pathlib import Path

import numpy as np


def parts(control):
    """Return the arguments of `bundles.write` for a bundle with this model and control file."""
    return {
        "model": {"path": None, "factory": f"{__name__}:load"},
        "cache": {"mode": "off"},
        "files": {"control.txt": str(control)},
    }


class Model:
    def __init__(self, control, is_first):
        self.control, self.is_first, self.is_lost = control, is_first, False

    def fault(self):
        """Return this rung's fault. "heavy" affects both rungs, so failing over does not help."""
        try:
            fault = self.control.read_text()
        except FileNotFoundError:
            return None
        return fault if self.is_first or fault == "heavy" else None

    def predict_proba(self, amounts):
        fault = self.fault()
        while self.fault() == "hang":
            self.control.with_name("hanging").touch()
            time.sleep(0.02)
        if fault == "raise":
            raise RuntimeError("injected")
        if fault == "fatal":
            self.control.unlink()
            self.is_lost = True
        if self.is_lost:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if fault == "slow":
            time.sleep(0.04)
        if fault == "heavy":
            time.sleep(0.005 * len(amounts))
        return np.where(amounts[:, :1] > 100, 0.9, 0.1) * (np.nan if fault == "nan" else 1)


def load(bundle):
    control = Path((bundle / "control.txt").read_text())
    return {"cuda": Model(control, True), "cpu": Model(control, False)}


def load_outside_platforms(bundle):
    """Pass the checks that `serve` makes in its own process, and fail inside the platform."""
    if "LAYA_PLUGINS_GRPC_PORT" in os.environ:
        raise RuntimeError("not in here")
    return load(bundle)
