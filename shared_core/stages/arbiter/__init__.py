"""Chooses each record's action from its mask and scores, and reports the reasons."""
