"""What one process has measured so far, for each case and each model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from msgspec.structs import replace

from kvconform.cases.case import Case
from kvconform.cases.prepared import PreparedCase
from kvconform.measuring.evidence import Evidence
from kvconform.measuring.probes import Behaviours
from kvconform.measuring.recording import case_record, dataset_record, unmeasured_by
from kvconform.measuring.suite import Suite
from kvconform.models.profiles import Profile
from kvconform.records.record import CaseRecord, ModelRecord

AnyEvidence = TypeVar("AnyEvidence", bound=Evidence)


class Measurements:
    """The source of a run's record. Whatever prepares or measures a case reports it here."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._cases: dict[str, CaseRecord] = {}
        self._models: dict[str, ModelRecord] = {}
        self._open: dict[str, Evidence] = {}
        self._recorded_progress: dict[str, int] = {}
        self.engine_packages: dict[str, str] = {}

    @contextmanager
    def preparing(self, case: Case) -> Iterator[None]:
        """Keep an error that this block raises as the reason why the case has no hits."""
        try:
            yield
        except Exception as error:
            record = self._cases.get(case.id) or CaseRecord(case.profile.name)
            self._keep(case, replace(record, unmeasured=unmeasured_by(error)))
            raise

    def add_dataset(self, prepared: PreparedCase) -> None:
        self.add_model(prepared.case.profile)
        if prepared.case.id not in self._cases:
            self._keep(prepared.case, dataset_record(prepared))

    def add_model(self, profile: Profile, behaviours: Behaviours | None = None) -> None:
        if behaviours or profile.name not in self._models:
            tokenizer = self._suite.tokenizer(profile)
            origin = self._suite.storable(tokenizer.origin)
            self._models[profile.name] = ModelRecord(tokenizer.fingerprint, origin, behaviours or {})

    @contextmanager
    def following(self, evidence: AnyEvidence) -> Iterator[AnyEvidence]:
        """Keep a case's record up to date with its evidence, for as long as its engine is in use."""
        name = evidence.prepared.case.id
        self._open[name] = evidence
        try:
            yield evidence
        finally:
            del self._open[name]
            self._recorded_progress.pop(name, None)

    def of_case(self, case: Case) -> CaseRecord | None:
        evidence = self._open.get(case.id)
        if evidence and self._recorded_progress.get(case.id) != evidence.progress:
            self._recorded_progress[case.id] = evidence.progress
            self._keep(case, case_record(evidence))
        return self._cases.get(case.id)

    def of_model(self, profile: Profile) -> ModelRecord | None:
        return self._models.get(profile.name)

    def _keep(self, case: Case, record: CaseRecord) -> None:
        if reason := record.unmeasured:
            record = replace(record, unmeasured=replace(reason, message=self._suite.storable(reason.message)))
        self._cases[case.id] = record
