"""Training a decision model: an offline tool, whose result is an ordinary bundle."""
