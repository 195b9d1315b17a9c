"""The base classes, readers and array helpers that several tasks share."""
