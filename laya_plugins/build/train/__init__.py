"""Offline training of a small neural network, which is written as an ordinary bundle."""
