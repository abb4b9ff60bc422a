"""Collects what one process has measured so far, for each case and each model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from msgspec.structs import replace

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.measuring.evidence import Evidence
from kvconform.measuring.probes import Behaviours
from kvconform.measuring.recording import case_record, dataset_record, unmeasured_from_error
from kvconform.measuring.suite import Suite
from kvconform.models.profiles import Profile
from kvconform.records.record import CaseRecord, ModelRecord

AnyEvidence = TypeVar("AnyEvidence", bound=Evidence)


class Measurements:
    """The case and model records of one process, from which the run record is built.

    All code that prepares or measures a case reports its results here.
    """

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._cases: dict[str, CaseRecord] = {}
        self._models: dict[str, ModelRecord] = {}
        self._active_evidence: dict[str, Evidence] = {}
        self._recorded_progress: dict[str, int] = {}
        self.engine_packages: dict[str, str] = {}

    @contextmanager
    def preparing(self, case: Case) -> Iterator[None]:
        """Record any error that this block raises as the reason why the case has no hits, and re-raise it."""
        try:
            yield
        except Exception as error:
            record = self._cases.get(case.id) or CaseRecord(case.profile.name)
            self._store(case, replace(record, unmeasured=unmeasured_from_error(error)))
            raise

    def add_dataset(self, prepared: PreparedCase) -> None:
        self.add_model(prepared.case.profile)
        if prepared.case.id not in self._cases:
            self._store(prepared.case, dataset_record(prepared))

    def add_model(self, profile: Profile, behaviours: Behaviours | None = None) -> None:
        if behaviours or profile.name not in self._models:
            tokenizer = self._suite.tokenizer(profile)
            origin = self._suite.storable(tokenizer.origin)
            self._models[profile.name] = ModelRecord(tokenizer.fingerprint, origin, behaviours or {})

    @contextmanager
    def tracking(self, evidence: AnyEvidence) -> Iterator[AnyEvidence]:
        """Keep a case's record up to date with its evidence inside this block, while its engine is in use."""
        name = evidence.prepared.case.id
        self._active_evidence[name] = evidence
        try:
            yield evidence
        finally:
            del self._active_evidence[name]
            self._recorded_progress.pop(name, None)

    def of_case(self, case: Case) -> CaseRecord | None:
        """Return the case's record, rebuilt first if more has been measured since the last call."""
        evidence = self._active_evidence.get(case.id)
        if evidence and self._recorded_progress.get(case.id) != evidence.progress:
            self._recorded_progress[case.id] = evidence.progress
            self._store(case, case_record(evidence))
        return self._cases.get(case.id)

    def of_model(self, profile: Profile) -> ModelRecord | None:
        return self._models.get(profile.name)

    def _store(self, case: Case, record: CaseRecord) -> None:
        """Store a case's record, with paths and secrets removed from the reason why it has no hits."""
        if reason := record.unmeasured:
            record = replace(record, unmeasured=replace(reason, message=self._suite.storable(reason.message)))
        self._cases[case.id] = record
