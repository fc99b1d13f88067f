"""Models. Each kind meets the pipeline at `seam.Model`, and nowhere else."""
