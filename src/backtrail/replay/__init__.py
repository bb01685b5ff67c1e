"""Episodes to batches. Nothing is imported here, so that `batches` needs no JAX."""
