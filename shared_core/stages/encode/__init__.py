"""Encodes a batch's raw values as the numbers that a model was trained on."""
