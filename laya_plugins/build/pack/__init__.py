"""Builds a bundle from a trained model and sample data, and checks that the two agree."""
