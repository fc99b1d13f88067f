"""Shadows and canaries, and the one state that all replicas follow."""
