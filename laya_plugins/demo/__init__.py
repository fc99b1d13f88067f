"""The demo: a bundle built from real data, served, and called."""
