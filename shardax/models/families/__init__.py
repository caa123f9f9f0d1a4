"""The built-in model families: for each, a config reader and a table of rules."""
