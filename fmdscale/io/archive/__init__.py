"""The archive format: shards, the manifest, and the plain Zarr view of them."""
