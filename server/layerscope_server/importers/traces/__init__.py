"""Trace events, as Chrome defined them: those of torch.profiler, and any others."""
