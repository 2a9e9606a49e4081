"""How a loss runs its networks: live, frozen, as targets and as ensembles."""
