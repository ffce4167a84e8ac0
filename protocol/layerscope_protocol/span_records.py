"""The fixed record that a span leaves at each of its ends. `client/core/core.h` has the same."""

import struct

RECORD = struct.Struct("<QQQQQIBBH")
"""guid, root, head, subject, time, thread, kind, lane, device time.

`root` is the outermost inference around the span, or else the span itself. `head` is its parent, or 0.
`subject` is what a start is an execution of, or the label of the exception that caused an end.
"""

EXECUTION, INFERENCE, LOAD, END, WORKLOAD, ATTRIBUTE = range(6)
"""The kinds. A WORKLOAD record's subject is an input or output layer, and its head the backend's label."""

PIECE = struct.Struct("<QQ28sBBcB")
"""An ATTRIBUTE record: guid, root, text, kind, the text's length, the attribute's `Kind`, whether more pieces follow.

Together the pieces hold the key, a NUL and the value. A float's value is its eight bytes, as spelling it out is slow.
"""
PIECE_TEXT = 28

FIRST_GUID = 1 << 40
"""Spans are numbered from here, and definitions from 1."""
GUID_STRIDE = 11
"""A span's own GUID, and those of the links and events that it may need."""

LANES = 64
"""Tasks with a span open are told apart by lane. Beyond this many, they share the last."""
