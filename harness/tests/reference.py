"""A simple model of vLLM's prefix cache, with one object per block. It shares no code with the estimate."""

from dataclasses import dataclass


@dataclass(eq=False)
class Block:
    prefix: tuple | None = None


class BlockPool:
    def __init__(self, block_size, num_blocks, unhashed_to_front, refresh_hits=True):
        self.size, self.to_front, self.refresh_hits = block_size, unhashed_to_front, refresh_hits
        self.free = [Block() for _ in range(num_blocks - 1)]
        self.cached = {}

    def serve(self, prompt, output_length):
        tokens = (*prompt, *["output"] * (output_length - 1))
        held = []
        while (end := (len(held) + 1) * self.size) < len(prompt) and self.cached.get(tokens[:end]):
            held.append(self.cached[tokens[:end]][0])
        hits = list(held)
        while len(held) * self.size < len(tokens):
            block = next(block for block in self.free if block not in held)
            if block.prefix:
                self.cached[block.prefix].remove(block)
            held.append(block)
            end = len(held) * self.size
            block.prefix = tokens[:end] if end <= len(tokens) else None
            if block.prefix:
                self.cached.setdefault(block.prefix, []).append(block)
        for block in reversed(held):
            if self.refresh_hits or block not in hits:
                self.free.remove(block)
                self.free.insert(0 if self.to_front and not block.prefix else len(self.free), block)
        return len(hits) * self.size
