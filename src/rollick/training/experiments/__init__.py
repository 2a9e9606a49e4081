"""Many runs at once: seeds side by side, comparisons between groups of them, and sweeps."""
