"""The audit trail: `entries` says what a line holds, and `chain` how lines are bound together."""
