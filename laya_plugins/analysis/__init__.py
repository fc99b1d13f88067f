"""Offline analysis of bundles, traces and traffic."""
