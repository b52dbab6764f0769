"""This package runs a launch in a Slurm job, and follows that job from outside."""
