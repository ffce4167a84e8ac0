"""One pipeline for every answer: a typed model, its outline and its rows, as JSON, text, Markdown or CSV."""
