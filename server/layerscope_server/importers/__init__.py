"""Other profilers' files, turned into ordinary streams. A format is a module here, and a line in `formats.py`."""
