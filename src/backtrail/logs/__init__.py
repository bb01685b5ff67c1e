"""Files to episodes and back."""
