"""One module a command: a config goes in and files come out."""
