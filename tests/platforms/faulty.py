"""A Python model with two rungs, whose first does what a file says, in whatever process it is."""

import time
from pathlib import Path

import numpy as np


def parts(control):
    return {
        "model": {"path": None, "factory": f"{__name__}:load"},
        "cache": {"mode": "off"},
        "files": {"control.txt": str(control)},
    }


class Model:
    def __init__(self, control, is_first):
        self.control, self.is_first = control, is_first

    def fault(self):
        """Both rungs are heavy together, so that neither is a way out."""
        try:
            fault = self.control.read_text()
        except FileNotFoundError:
            return None
        return fault if self.is_first or fault == "heavy" else None

    def predict_proba(self, amounts):
        fault = self.fault()
        while self.fault() == "hang":
            time.sleep(0.02)
        if fault == "raise":
            raise RuntimeError("injected")
        if fault == "slow":
            time.sleep(0.04)
        if fault == "heavy":
            time.sleep(0.005 * len(amounts))
        return np.where(amounts[:, :1] > 100, 0.9, 0.1) * (np.nan if fault == "nan" else 1)


def load(bundle):
    control = Path((bundle / "control.txt").read_text())
    return {"cuda": Model(control, True), "cpu": Model(control, False)}
