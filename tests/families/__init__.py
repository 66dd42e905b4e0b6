"""A case of each family: a function that writes a tiny checkpoint and returns its reference."""

from tests.families import dense, experts, hybrid, latent, other

CASES = dense.CASES | experts.CASES | latent.CASES | hybrid.CASES | other.CASES
