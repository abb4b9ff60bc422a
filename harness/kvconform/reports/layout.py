"""The report of `kvconform layout`, which shows the KV cache that vLLM builds for a model."""

from collections import Counter

from kvconform.layout import Layout
from kvconform.records.layout_file import LayoutFile
from kvconform.reports.model import Report, Table


def layout_report(layout_file: LayoutFile) -> Report:
    layout = layout_file.layout
    groups: list[tuple[str, ...]] = [
        (
            str(count),
            group.kind.replace("_", " "),
            str(group.layers or ""),
            str(group.block_size),
            str(group.window or ""),
        )
        for group, count in Counter(layout.groups).items()
    ]
    tables = [
        Table("KV groups", ("Groups", "Kind", "Layers in each", "Block size", "Window"), groups),
        Table(
            "The cache",
            ("", ""),
            [(name, value) for name, value in _cache_properties(layout).items() if value],
        ),
    ]
    return Report(
        f"{layout_file.model} on vLLM {layout_file.vllm}, for the GPU {layout.hardware}",
        None,
        tables,
        layout_file.notes,
    )


def _cache_properties(layout: Layout) -> dict[str, str | None]:
    # Each block of the pool is as large as the largest group's.
    pool_bytes = (layout.num_blocks or 0) * max(group.bytes_per_block or 0 for group in layout.groups)
    speculation = layout.speculation
    return {
        "Prefix caching": f"on, in steps of {layout.block_size} tokens" if layout.prefix_caching else "off",
        "Blocks": f"{layout.num_blocks:,}",
        "Memory on one GPU": f"{pool_bytes / 2**30:.2f} GiB" if pool_bytes else None,
        "Capacity, as vLLM logs it": f"{layout.capacity_tokens:,} tokens" if layout.capacity_tokens else None,
        "Longest request": f"{layout.max_model_len:,} tokens",
        "Prefill chunk": f"{layout.prefill_chunk:,} tokens",
        "Speculation": f"{speculation.method}, {speculation.drafts} speculative tokens"
        if speculation
        else None,
    }
