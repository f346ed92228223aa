"""What runs and writes."""
