"""GEMMs on packed weights. The weights are the left operand, and are widened in registers."""
