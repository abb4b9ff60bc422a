"""Bounds on input, far above real use. docs/formats.md lists them."""

LINE_CHARACTERS = 64 * 2**20
CSV_COLUMNS = 2**18
PROMPT_TOKENS = 10_000_000
PROMPT_CHARACTERS = 2**23
MESSAGES = 65_536
CHOICES = 1024
BLOCK_TOKENS = 65_536
REQUESTS = 10_000_000
TRACE_BLOCKS = 100_000_000
TIER_GIB = 10**9
RANKS = 16
REPLICAS = 64
REPEATS = 100
NESTING = 32
YAML_CHARACTERS = 2**20
YAML_VALUES = 500_000
SCRIPT_CHARACTERS = 2**18
SCRIPT_STEPS = 100_000
SCRIPT_EXPANSION = 2**23
SOURCE_BYTES = 2**31
MATRIX_CASES = 1_000
SECONDS = 1_000_000
ANSWER_BYTES = 128 * 2**20


def prompt_characters(longest: int | None) -> int:
    """For a server that takes this many tokens. No real text has 16 characters to a token."""
    return max(PROMPT_CHARACTERS // 4, 16 * longest) if longest else PROMPT_CHARACTERS
