"""Tool calls and reasoning, as models write them: the formats, and one streaming parser."""
