"""The stages that a batch passes through. `pipeline.executor` runs them in order."""
