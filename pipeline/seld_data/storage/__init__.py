"""File I/O: text, tables, weights, downloads and overwrite protection."""
