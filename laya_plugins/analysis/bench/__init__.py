"""Load testing of a bundle or a server, for `bench` and `tune`."""
