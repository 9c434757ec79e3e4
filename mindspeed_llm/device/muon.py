"""What Muon's step and `plan` must agree on."""

# Stacked experts are orthogonalised together, up to this many elements at a time.
BATCH_ELEMENTS = 2**26
# For each element of a batch: the gathered shards, their concatenation, two iterates and two Gram matrices.
WORKING_BYTES = 16


def is_matrix_name(name: str) -> bool:
    """Per-layer embeddings have two axes too, and so has a filter for each channel."""
    return not name.endswith((".table", ".conv"))
