"""The command line: one thin file a command. Import nothing heavy at module level."""
