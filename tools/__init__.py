"""Programs that make files which ship with the library."""
