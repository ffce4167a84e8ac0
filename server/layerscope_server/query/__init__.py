"""The one place that knows how spans are stored. Every question is asked through it, of a `Selection`."""
