"""The viewer and the monitoring endpoints, over HTTP, in processes apart from the reader's."""
