"""Tree ensembles. `docs/architecture.md` describes the four ways in which they are evaluated."""
