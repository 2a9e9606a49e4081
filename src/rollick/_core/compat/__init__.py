"""The private names of torch and tensordict, each used in this one place and tested."""
