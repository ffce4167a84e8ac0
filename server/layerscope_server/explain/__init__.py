"""Why the slow inferences were slow."""
