"""The napari plugin: a reader for archives and results, and a widget that denoises a layer."""
