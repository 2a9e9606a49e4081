"""The tape's kernels: small loops of fixed shape, written as LLVM IR and compiled on demand."""
