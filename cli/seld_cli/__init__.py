"""The `seld` command: it parses, calls and prints. Stages are imported only when used, so help is instant."""
