"""Reports: run state as JSON, Markdown, HTML, CSV and terminal views."""
