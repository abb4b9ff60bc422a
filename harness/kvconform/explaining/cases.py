"""Explains the simulated cases of a run record: adds the client's causes, and searches for fixes."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.cases.workload import Workload, file_source, load_source_workload, with_load_applied
from kvconform.errors import InputError, InputWarning
from kvconform.estimates.miss_causes import CAUSES, with_client_causes
from kvconform.explaining.changes import Situation, changes_for
from kvconform.explaining.reruns import CaseReruns
from kvconform.explaining.search import Trial, find_fixes
from kvconform.measuring.feasibility import as_served_before_start
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.shrinking import Deadline
from kvconform.measuring.suite import Suite
from kvconform.records.explanation import ExplainedRequests, Explanation, outcome_of
from kvconform.records.record import CaseRecord, RunRecord
from kvconform.tokenization.volatile.search import ClientCauses, find_client_causes
from kvconform.traces.replies import with_token_paths

_ONE_AT_A_TIME_NOTE = "The case has no `load`, so its requests were simulated one at a time."
_NO_RERUNS_NOTE = "No fix was tried, because --remedy-budget is 0."


@dataclass(frozen=True)
class Explainer:
    """Explains cases with the engines of one release."""

    suite: Suite
    servers: ServerManager
    shows_text: bool
    at_once: int
    """The number of reruns that run at the same time."""
    _sources: dict[str, tuple[Workload, ClientCauses]] = field(default_factory=dict)

    def explain_all(self, cases: Sequence[Case], record: RunRecord, budget_s: float) -> Iterator[Explanation]:
        """Explain each case that the record has misses for. The cases' reruns share the time budget."""
        measured = [case for case in cases if record.case(case.id).misses]
        for index, case in enumerate(measured):
            source, client = self._client_side(case)
            started = Deadline.after(budget_s)
            yield self._explain(case, record, source, client, budget_s / (len(measured) - index))
            budget_s = started.seconds_left

    def _client_side(self, case: Case) -> tuple[Workload, ClientCauses]:
        """Return a case's requests before `load.scale`, and what its client loses. Cases may share both."""
        deployment = case.deployment
        key = repr([case.path, case.requests, deployment.longest_request, deployment.rendering])
        if key not in self._sources:
            self._sources.clear()
            find_tokenizer = partial(self.suite.tokenizer, case.profile)
            with warnings.catch_warnings(action="ignore", category=InputWarning):  # The run has given them.
                workload = load_source_workload(case, self.suite.access, find_tokenizer)
            none = np.zeros(len(workload.trace), dtype=np.int64)
            client = ClientCauses(none, none, None)
            if source := file_source(case, self.suite.access, find_tokenizer):
                client = find_client_causes(source, workload.trace, workload.source_indices, self.shows_text)
            self._sources[key] = workload, client
        return self._sources[key]

    def _explain(
        self, case: Case, record: RunRecord, source: Workload, client: ClientCauses, budget_s: float
    ) -> Explanation:
        measured = record.case(case.id)
        assert case.load
        assert measured.load
        assert measured.layout
        assert measured.misses
        assert measured.deployment
        workload = with_load_applied(source, case)
        explanation = Explanation(
            case.id,
            _explained_requests(case, measured, source, workload, client),
            outcome_of(measured.load.runs[0]),
            client.parts
            and [replace(part, example=source.source_indices[part.example]) for part in client.parts],
            layout=measured.layout,
            unsure_tokens=measured.misses.unsure_tokens,
            notes=[_ONE_AT_A_TIME_NOTE] if case.is_one_at_a_time else [],
        )
        if not budget_s:
            return replace(explanation, notes=[*explanation.notes, _NO_RERUNS_NOTE])
        notes = list(explanation.notes)
        repaired = None
        try:
            if client.repaired:
                repaired = with_load_applied(replace(source, trace=client.repaired), case)
        except InputError as error:
            notes.append(f"The repaired prompts could not be simulated: {error}")
        situation = Situation(
            as_served_before_start(self.suite, case),
            case.load,
            measured.layout,
            measured.deployment.settings,
            (client.parts or ()) if repaired else (),
            is_size_guessed=bool(case.deployment.guess_end),
            has_filled_a_cache=bool(measured.load.runs[0].has_filled_a_cache),
        )
        reruns = CaseReruns(
            PreparedCase(case, workload, self.suite.tokenizer(case.profile), None),
            repaired,
            explanation.missed_tokens["prompt_change"],
            {
                one.check
                for one in record.checks
                if one.case == case.id and one.outcome in ("failed", "xfailed")
            },
            self.servers,
            Deadline.after(budget_s),
            self.at_once,
        )
        baseline = Trial(explanation.outcome, explanation.missed_tokens)
        fixes, search_notes = find_fixes(baseline, partial(changes_for, situation=situation), reruns)
        return replace(explanation, fixes=fixes, notes=[*notes, *map(self.suite.storable, search_notes)])


def _explained_requests(
    case: Case, measured: CaseRecord, source: Workload, workload: Workload, client: ClientCauses
) -> ExplainedRequests:
    """Join the record's requests with the client's causes. A copy from `load.scale` has its original's."""
    assert case.load
    assert measured.load
    assert measured.hits
    assert measured.misses
    sent = measured.load.sent
    position_of = {place: position for position, place in enumerate(source.source_indices)}
    originals = [position_of[place] for place in sent.places]
    missed = with_client_causes(
        measured.misses.arrays(len(originals)), client.changed[originals], client.isolated[originals]
    )
    trace = with_token_paths(workload.trace, case.load.replies == "reused")
    assert trace.tokens
    matches = trace.tokens.longest_matches(trace.input_lengths, trace.known_lengths)[1]
    origins = zip(workload.source_indices, workload.copies or [0] * len(trace), strict=True)
    match_of = dict(zip(origins, np.append(workload.source_indices, -1)[matches].tolist(), strict=True))
    return ExplainedRequests(
        places=np.array(sent.places),
        prompts=np.array(sent.prompts),
        hits=np.array(measured.hits.observed),
        missed={cause: missed[cause] for cause in CAUSES},
        matches=np.array([match_of[origin] for origin in sent.origins]),
        seconds=None if case.is_one_at_a_time else np.array(sent.seconds),
        engines=np.array(sent.engines) if sent.engines else None,
    )
