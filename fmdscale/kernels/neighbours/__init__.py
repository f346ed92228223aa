"""Using the frames beside a frame, in time or depth: aligning them, and averaging them in groups."""
