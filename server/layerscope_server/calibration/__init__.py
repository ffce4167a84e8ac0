"""Measures how fast this machine multiplies matrices and reads memory, with each runtime that is installed."""
