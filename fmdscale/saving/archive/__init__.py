"""Archives as a target."""
