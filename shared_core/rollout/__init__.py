"""Changing the bundle that serves: following its folder, and trying a candidate first."""
