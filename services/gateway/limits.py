"""The gateway's limits and rates. docs/api.md states them."""

HTTP_BODY_BYTES = 16 << 20
GRPC_MESSAGE_BYTES = 64 << 20

PROMPT_BYTES_PER_TOKEN = 32
"""Text longer than this times the context is refused without tokenizing it."""
MESSAGES = 4096
TEMPLATE_ARGS_BYTES = 64 << 10
TEMPLATE_ARGS_DEPTH = 32
STOP_STRINGS = 32
STOP_STRING_CHARACTERS = 256
STOP_TOKEN_IDS = 256
TOP_LOGPROBS = 20
NAME_CHARACTERS = 256
"""Of a request id, a role and a cache salt."""
TEMPERATURE = 100.0

OPEN_REQUESTS = 16_384
OPEN_PROMPT_BYTES = 1 << 30
"""Of all open requests together, as text or at four bytes a token."""
BREAKS_WITHOUT_PROGRESS = 5
"""A request that sees this many broken links and no token between them may be their cause."""

# Chunks a second, over all requests. Each rate costs about a quarter of the gateway's core.
GRPC_STREAM_CHUNKS = 2_000
EVENT_STREAM_CHUNKS = 6_000
SHARED_CHUNKS = 12_000
"""For chunks that are no message of their own: those of a batch stream or a whole answer."""
