"""A bundle on disk: its manifest, and the files that the manifest names."""
