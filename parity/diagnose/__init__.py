"""From a failure to its kernel, its cause and a reproducer. Nothing here knows of a planted fault."""
