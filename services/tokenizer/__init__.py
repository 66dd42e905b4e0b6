"""Chat templates and tokenizing."""
