"""From a model's statements to the densities and conditionals that kernels need."""
