"""Running a bundle on a serving platform: `serve` and `export`."""
