"""Generated messages of the links between services."""
