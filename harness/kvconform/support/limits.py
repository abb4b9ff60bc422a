"""Size limits on input, set far above real use. docs/reference/formats.md lists them."""

LINE_CHARACTERS = 64 * 2**20
CSV_COLUMNS = 2**18
PROMPT_TOKENS = 10_000_000
PROMPT_CHARACTERS = 2**23
MESSAGES = 65_536
CHOICES = 1024
TEMPLATE_SECONDS = 3
TEMPLATE_SECONDS_PER_MESSAGE = 0.005
TEMPLATE_BYTES = 2**30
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


def prompt_characters(max_model_len: int | None) -> int:
    """Return the limit on a prompt's characters for a server that takes `max_model_len` tokens.

    It allows 16 characters per token, which no real text reaches.
    """
    return max(PROMPT_CHARACTERS // 4, 16 * max_model_len) if max_model_len else PROMPT_CHARACTERS
