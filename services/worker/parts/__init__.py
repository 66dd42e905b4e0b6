"""What families are built from. Only these parts know how ranks divide a layer."""
