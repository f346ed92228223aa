"""Cameras whose pixels differ: measuring their maps, and correcting frames with them."""
