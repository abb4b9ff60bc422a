"""A case's entry in the run record as flat figures, for JUnit properties."""

from kvconform.records.record import HIT_KINDS
from kvconform.support.documents import Document

LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")


def timing_label(latency: Document) -> str:
    return "engine overhead (no weights)" if latency["weightless"] else "model latency"


def case_figures(case: Document) -> dict[str, object]:
    figures = {
        name: value
        for name, value in (case.get("dataset", {}) | case.get("geometry", {})).items()
        if value is not None
    }
    for kind in HIT_KINDS:
        figures |= {
            f"{side}_{kind.removesuffix('s')}_tokens": sum(hits) for side, hits in case.get(kind, {}).items()
        }
    if latency := case.get("latency"):
        figures["timings"] = timing_label(latency)
        figures |= {
            key: latency[key] for key in ("requests_per_s", "output_tokens_per_s", "client_fell_behind")
        }
        for name in (*LATENCIES, "late_ms"):
            figures |= {f"{name}_{rank}": value for rank, value in (latency[name] or {}).items()}
    return figures
