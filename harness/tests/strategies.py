from hypothesis import strategies as st

from kvconform.traces.trace import Request


@st.composite
def workloads(draw, most=25):
    """Draw a block size and requests. There are few block ids, so shared prefixes and repeats are common."""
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
    """Return prompts in which each token is its block's id, or a label of its request if there is no id."""
    return [
        [
            one.block_ids[at // size] if at // size < len(one.block_ids) else f"request {index}"
            for at in range(one.input_length)
        ]
        for index, one in enumerate(requests)
    ]
