"""Arm NN's profile. `profile` is the importer: one file may mix the two syntaxes that its neighbours read."""
