"""Image files as an archive: reading headers, giving labels, and building lazy datasets."""
