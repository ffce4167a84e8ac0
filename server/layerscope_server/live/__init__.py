"""What the runtimes are doing now, for `top`."""
