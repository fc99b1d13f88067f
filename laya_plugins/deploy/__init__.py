"""Runs a bundle on a serving platform: the code behind `serve` and `export`."""
