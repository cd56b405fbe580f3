"""CuTe DSL code. Only compile workers import it."""
