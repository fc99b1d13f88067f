"""Looking at a bundle's rules: as the graph that they compile to, and against examples."""
