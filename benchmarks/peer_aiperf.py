"""aiperf's own path from a Mooncake trace to prompts, without the benchmark around it.

Run by aiperf's Python: peer_aiperf.py TRACE TOKENIZER OUTPUT
"""

import json
import sys
from pathlib import Path

from aiperf.common import random_generator
from aiperf.common.tokenizer import Tokenizer
from aiperf.dataset.generator.prompt import PromptGenerator
from aiperf.dataset.loader.hash_ids_synthesis import HashIdsPromptRequest, HashIdsPromptSynthesisMixin


class Loader(HashIdsPromptSynthesisMixin):
    def __init__(self, tokenizer: str) -> None:
        self.prompt_generator = PromptGenerator(
            prompts=None, prefix_prompts=None, tokenizer=Tokenizer.from_pretrained(tokenizer)
        )
        self._tokenizer_name, self._tokenizer_revision, self._trust_remote_code = tokenizer, "main", False
        self._block_size = 512


if __name__ == "__main__":
    trace, tokenizer, output = sys.argv[1:]
    random_generator.init(0)
    rows = map(json.loads, Path(trace).read_text().splitlines())
    requests = [
        HashIdsPromptRequest(str(at), row["hash_ids"], row["input_length"]) for at, row in enumerate(rows)
    ]
    with Path(output).open("w") as file:
        for prompt in Loader(tokenizer).synthesize_prompts_from_hash_ids(requests).values():
            print(json.dumps({"prompt": prompt}), file=file)
