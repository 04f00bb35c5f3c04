"""The commands, composed from the other packages."""
