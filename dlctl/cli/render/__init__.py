"""Everything that the commands print: live views, tables, summaries and errors."""
