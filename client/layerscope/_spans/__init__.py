"""What the application's threads write to: the queue of spans, what those refer to, and the counters."""
