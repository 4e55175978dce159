"""For each supported JAX primitive, a rule that maps its operands to lazy arrays."""
