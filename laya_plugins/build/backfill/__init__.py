"""Computes the windows of past records, and fills a store with them."""
