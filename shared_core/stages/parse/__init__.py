"""Parses and validates records, and stores them as the columns of a batch."""
