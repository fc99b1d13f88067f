"""Scores that the model has given before. Never decisions: rules and gates run on every record."""
