"""Making bundles: `pack`, `train` and `quantize`."""
