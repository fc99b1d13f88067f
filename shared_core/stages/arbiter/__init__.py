"""From masks and scores to one action for each record, and the reasons for it."""
