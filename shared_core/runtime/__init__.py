"""`Runtime`, and the bundle versions that it serves: reloads, shadows and canaries."""
