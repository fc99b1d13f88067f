"""Inspecting a bundle's rules: drawing their compiled graph, and testing them on examples."""
