"""The in-process profiler, which keeps events in memory and prints them as Arm NN does."""
