"""The small surface that a framework must offer, and the choice of framework."""
