"""Starts a real serving platform on this machine, and stops all of its processes afterwards."""
