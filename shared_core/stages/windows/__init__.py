"""Windowed features: counts and sums of earlier records, which rules read as `logins[60m]`."""
