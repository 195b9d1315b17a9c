"""The one loop, and the run folder that it fills. No framework is imported here."""
