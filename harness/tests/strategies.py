from hypothesis import strategies as st

from kvconform.traces.trace import Request


@st.composite
def workloads(draw, most=25):
    """A block size and requests, from so few ids that prefixes, repeats and partial blocks abound."""
    size = draw(st.sampled_from([1, 2, 3, 4, 8]))
    requests = []
    for arrival in range(draw(st.integers(1, most))):
        blocks = draw(st.integers(1, 5))
        length = blocks * size - draw(st.just(0) | st.integers(0, size - 1))
        named = draw(st.just(blocks) | st.integers(0, blocks))
        ids = draw(st.lists(st.integers(0, 1), min_size=named, max_size=named))
        requests.append(Request(arrival, length, draw(st.integers(1, 9)), ids))
    return size, requests


def symbolic_prompts(size, requests):
    """Each token named by its block's id, or by its request where the block has none."""
    return [
        [
            one.block_ids[at // size] if at // size < len(one.block_ids) else f"own {index}"
            for at in range(one.input_length)
        ]
        for index, one in enumerate(requests)
    ]
