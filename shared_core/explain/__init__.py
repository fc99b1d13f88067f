"""Explains decisions. It uses a dry run, so the record is not cached, counted or traced."""
