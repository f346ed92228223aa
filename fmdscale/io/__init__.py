"""Source readers, the archive format, and writers."""
