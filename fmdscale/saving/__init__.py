"""Computing a result and writing it to a target."""
