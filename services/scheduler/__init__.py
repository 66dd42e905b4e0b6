"""The queue, the radix tree, page numbers and the plan of each step."""
