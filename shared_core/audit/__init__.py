"""The audit trail. `entries` defines what a line holds, and `chain` how lines are hash-chained."""
