"""One loaded bundle, the builder that loads it, and the executor that decides requests."""
