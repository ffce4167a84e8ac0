"""A report in each format. A format is a module here with `write(reports, file)`, and a line in `FORMATS`."""

FORMATS = {
    "table": "render.table",
    "json": "render.as_json",
    "csv": "report.rows",
    "markdown": "render.markdown",
    "html": "viewer.offline",
}
