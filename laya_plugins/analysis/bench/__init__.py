"""Putting load on a bundle or a server, for `bench` and `tune`."""
