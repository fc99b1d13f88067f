"""Writes a bundle in the layout that each platform deploys."""
