"""Finding the files of each split, in a folder or on the hub."""
