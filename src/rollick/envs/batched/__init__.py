"""Several envs as one, in this process or in workers."""
