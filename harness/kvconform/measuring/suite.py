"""Loads the cases, model profiles, tokenizers and engine that a run's options name, once in each process."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from msgspec import structs

from kvconform.cases.case import Case, CaseResource, Subject, profile_of
from kvconform.cases.downloads import TraceAccess, candidate_paths
from kvconform.cases.fault_injection import fault_injection_cases
from kvconform.cases.folder import CaseFolder
from kvconform.cases.keys import FileSource
from kvconform.cases.loading import case_paths, load_cases
from kvconform.cases.materialize import materialize_case
from kvconform.cases.prepared import PreparedCase
from kvconform.cases.snapshot import snapshot_path
from kvconform.cases.variations import parse_varied_settings, with_variations
from kvconform.cases.workload import Workload, load_workload
from kvconform.deployments.deployment import Deployment
from kvconform.deployments.features import without_connector
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.engines.choice import EngineChoice, choose
from kvconform.errors import InputError
from kvconform.flags.parsing import Flag, merge_flags
from kvconform.load import Load
from kvconform.measuring.probes import probe_deployment
from kvconform.models.hardware import DEFAULT_HARDWARE, hardware_option
from kvconform.models.profiles import Profile, built_in_profiles
from kvconform.models.tokenizer import Tokenizer, profile_tokenizer
from kvconform.options import Options
from kvconform.records.deviations import load_deviations
from kvconform.records.layout_file import read_layout
from kvconform.records.metric_changes import MIN_SEEDS_TO_PASS
from kvconform.releases import FILESYSTEM_TIER_SINCE, has_reached, parse_version
from kvconform.support.directories import BUILT_IN_CASES, build_once
from kvconform.support.documents import Document, suggestion
from kvconform.support.files import reading, user_path
from kvconform.support.outputs import refuse_clashes, refuse_unwritable
from kvconform.support.secrets import redact_for_storage


def _without_what_cannot_run(case: Case, engine: EngineChoice | None) -> Case:
    """Remove the KV connector from a load that is based on the user's flags, if this engine cannot run it.

    The verdict then names the connector as not covered. Any other case is returned unchanged.
    """

    def runnable(pool: Deployment) -> Deployment:
        if not (pool.connector and pool.connector.is_from_user_flags):
            return pool
        if case.load and pool.needs_lmcache and not (engine and engine.lmcache):
            return without_connector(pool, " (which takes --lmcache VERSION)")
        is_too_old = engine and not engine.url and not has_reached(engine.vllm, FILESYSTEM_TIER_SINCE)
        if pool.connector.has_filesystem and is_too_old:
            return without_connector(pool, f" (which kvconform runs from vLLM {FILESYSTEM_TIER_SINCE} on)")
        return pool

    deployment = case.deployment.for_each_pool(runnable)
    load = case.load
    if load and load.shared_tier and not deployment.connector:
        load = structs.replace(load, shared_tier=False)
    return replace(case, deployment=deployment, load=load)


class Suite:
    """The cases, model profiles, engine and other validated inputs that the options of one run name."""

    def __init__(self, options: Options, base_folder: Path, controller_state: Document | None = None) -> None:
        """Load and validate the run's inputs. Relative paths start from `base_folder`.

        In an xdist worker, `controller_state` is the result of the controller's `for_workers`.
        """
        self.options = options
        self._base_folder = base_folder
        self.case_paths = case_paths(options.cases, base_folder)
        self._hardware = hardware_option(options.hardware or DEFAULT_HARDWARE, base_folder)
        deployment_file = self.path(options.deployment) if options.deployment else None
        cases = [self._with_default_hardware(case) for case in load_cases(self.case_paths, deployment_file)]
        if options.simulates_served_cases:
            cases = [
                case if case.load or case.is_fixed else replace(case, load=Load(), is_one_at_a_time=True)
                for case in cases
            ]
        varied = parse_varied_settings(options.vary)
        self.extra_flags = ExtraFlags.parse(options.vllm_arg, self._base_folder)
        self._validate_options()
        # Workers use the controller's choice of engine, so that all of them collect the same checks.
        if controller_state:
            self.choice = EngineChoice(**controller_state["choice"]) if controller_state["choice"] else None
        else:
            self.choice = self.find_engine()
        cases = [_without_what_cannot_run(case, self.choice) for case in cases]
        self.cases = [
            *with_variations(cases, varied, base_folder),
            *fault_injection_cases(cases),
        ]
        self.known_layout = (
            read_layout(self.path(options.vllm_layout)).layout if options.vllm_layout else None
        )
        self.profiles = self._collect_profiles()
        self.access = TraceAccess(tuple(map(self.path, options.trace_dir)), options.download)
        self.deviations = (
            load_deviations(self.path(options.known_deviations)) if options.known_deviations else []
        )
        self._tokenizer_folders = self._parse_tokenizers()
        self._tokenizers: dict[str, Tokenizer] = {}
        self._workloads: dict[str, Workload] = {}
        self._server_numbers: dict[Deployment, int] = {}
        self._validate_outputs()
        self.owner_pid: int | None = None
        """The xdist controller's process id, if this is a worker on the controller's machine."""
        if controller_state and controller_state["pid"] == os.getppid():
            self.owner_pid = controller_state["pid"]

    def find_engine(self) -> EngineChoice | None:
        """Return the engine that the options name. Raise an error if it is a server that does not answer."""
        options = self.options
        engines = options.vllm, options.vllm_python, options.vllm_url
        return choose(*engines, options.lmcache, options.lmcache_url, options.engine_timeout)

    def for_workers(self) -> Document:
        """Return what xdist workers need from the controller: its choice of engine and its process id."""
        return {"choice": asdict(self.choice) if self.choice else None, "pid": os.getpid()}

    def path(self, name: str) -> Path:
        return self._base_folder / user_path(name)

    def tokenizer(self, profile: Profile) -> Tokenizer:
        if profile.name not in self._tokenizers:
            folder = self._tokenizer_folders.get(profile.name)
            self._tokenizers[profile.name] = profile_tokenizer(
                profile, folder, self.options.trust_remote_code
            )
        return self._tokenizers[profile.name]

    def workload(self, case: Case) -> Workload:
        if case.id not in self._workloads:
            self._workloads[case.id] = load_workload(case, self.access, lambda: self.tokenizer(case.profile))
        return self._workloads[case.id]

    def prepared(self, case: Case, workspace: Path) -> PreparedCase:
        """Return the case with its workload and tokenizer, writing any case folder into `workspace`."""
        workload = self.workload(case)
        tokenizer = self.tokenizer(case.profile)
        if CaseResource.FOLDER not in case.resources:
            return PreparedCase(case, workload, tokenizer, None)
        root = workspace / case.id / "case"
        try:
            # The "done" marker is locked and appears only on success, so just one worker writes the folder.
            build_once(root.with_name("done"), lambda _: materialize_case(case, workload, tokenizer, root))
        except InputError as error:
            raise InputError(f"{case.path}: {error}") from None
        return PreparedCase(case, workload, tokenizer, CaseFolder(root))

    def storable(self, text: str) -> str:
        """Return the text without secrets and local paths, so that it is safe to store in a record."""
        return redact_for_storage(
            text, {self._base_folder, *(case.path.parent for case in self.cases), *self.access.folders}
        )

    def as_served(
        self, deployment: Deployment, last_flags: Sequence[Flag] = (), varied_settings: Sequence[str] = ()
    ) -> Deployment:
        """Return the deployment with the --vllm-arg flags applied, and then the flags in `last_flags`.

        A --vllm-arg flag is left out if the case varies the same setting.
        """
        extra = self.extra_flags
        direct = [flag for flag in extra.direct if flag.setting not in varied_settings]
        return resolve_deployment(
            deployment, replace(extra, direct=merge_flags(direct, last_flags)), self.releases[0]
        )

    def server_for(self, subject: Subject) -> Deployment:
        """Return the deployment of the server on which a case runs, or on which a model is probed."""
        # With --vllm-url, all cases share the user's server, whatever settings they ask for.
        if isinstance(subject, Case) and not self.options.vllm_url:
            return subject.deployment
        profile = profile_of(subject)
        hardware = next(case.deployment.hardware for case in self.cases if case.profile == profile)
        return probe_deployment(profile, hardware)

    def server_number(self, subject: Subject) -> int:
        """Return a number that identifies the server of a case or model.

        The number is the same in every xdist worker, because all workers collect the checks in the same
        order.
        """
        if self.options.vllm_url:
            return 0
        return self._server_numbers.setdefault(self.server_for(subject), len(self._server_numbers))

    @property
    def releases(self) -> tuple[str | None, str | None]:
        """The versions of vLLM and of LMCache under test. Each is None if the run has no such engine."""
        return (self.choice.vllm, self.choice.lmcache) if self.choice else (None, None)

    def repeats_of(self, case: Case) -> int:
        """Return the number of seeds with which a case's load runs.

        A run record gets several seeds, because a comparison of two records needs them. So does fault
        injection, because a small change in step times can decide whether one seed triggers a race.
        """
        is_for_a_record = self.options.run_record and not self.options.gate_adds_seeds
        return self.options.repeats or (
            MIN_SEEDS_TO_PASS if case.has_injected_faults or is_for_a_record else 1
        )

    @property
    def built_in_ids(self) -> set[str]:
        return {
            case.id for case in self.cases if case.path.resolve().is_relative_to(BUILT_IN_CASES.resolve())
        }

    @property
    def recorded_log(self) -> Path | None:
        """The scheduler log that --vllm-log names for offline checking, if any.

        This is None with --vllm-url, because --vllm-log is then the running server's log.
        """
        return (
            self.path(self.options.vllm_log) if self.options.vllm_log and not self.options.vllm_url else None
        )

    @property
    def outputs(self) -> list[Path | None]:
        """The paths of the run record, the HTML report and the Markdown. Each is None if not wanted."""
        names = (self.options.run_record, self.options.report_html, self.options.report_markdown)
        return [self.path(name) if name else None for name in names]

    def _with_default_hardware(self, case: Case) -> Case:
        """Return the case with the run's hardware filled in, unless the case names its hardware itself."""
        deployment = case.deployment.for_each_pool(
            lambda pool: replace(pool, hardware=pool.hardware or self._hardware)
        )
        return replace(case, deployment=deployment)

    def _collect_profiles(self) -> dict[str, Profile]:
        profiles: dict[str, Profile] = {}
        for case in self.cases:
            other = profiles.setdefault(case.profile.name, case.profile)
            if (other, other.config) != (case.profile, case.profile.config):
                raise InputError(
                    f"{case.path}: model: two different profiles are named {case.profile.name}. "
                    "Rename one of them."
                )
        return profiles

    def _parse_tokenizers(self) -> dict[str, str]:
        """Return the folder that --tokenizer gives for each profile name."""
        folders = {}
        known = sorted({*self.profiles, *built_in_profiles()})
        for argument in self.options.tokenizer:
            name, _, folder = argument.partition("=")
            if not folder:
                raise InputError(
                    f"--tokenizer {argument}: write it as PROFILE=PATH, such as {known[0]}=./tokenizer"
                )
            if name not in known:
                raise InputError(
                    f"--tokenizer {argument}: no profile is named {name!r}. {suggestion(name, known)}"
                )
            folders[name] = str(self.path(folder))
        return folders

    def _validate_options(self) -> None:
        """Raise `InputError` for a bad option now, instead of after a run of several minutes."""
        options = self.options
        if options.assume_rules:
            parse_version(options.assume_rules)
        if options.vllm_log:
            with reading(self.path(options.vllm_log)):
                self.path(options.vllm_log).open("rb").close()
        if options.vllm_arg and not (options.vllm or options.vllm_python):
            raise InputError("--vllm-arg is for servers that kvconform starts: give --vllm or --vllm-python")
        if options.vllm_layout and not options.vllm_url:
            raise InputError(
                "--vllm-layout goes with --vllm-url. "
                "Leave it out, because a server that kvconform starts reports its layout itself."
            )

    def _validate_outputs(self) -> None:
        """Raise `InputError` if an output cannot be written, or names an input or another output."""
        named_by_pytest = self.options.xmlpath, self.options.log_file
        outputs = [*filter(None, self.outputs), *map(self.path, filter(None, named_by_pytest))]
        refuse_unwritable(outputs)
        if outputs:
            refuse_clashes(outputs, self.inputs())

    def inputs(self) -> Iterator[Path]:
        """Yield every file that the run may read, so that no output overwrites one."""
        yield from map(
            self.path,
            filter(None, [self.options.vllm_log, self.options.vllm_layout, self.options.known_deviations]),
        )
        if self.options.hardware and not isinstance(self._hardware, str):
            yield self.path(self.options.hardware)
        yield from self.extra_flags.files
        for case in self.cases:
            yield from (*case.input_files, snapshot_path(case))
            if isinstance(case.source, FileSource) and case.source.url and case.source.sha256:
                yield from candidate_paths(case.source.url, case.source.sha256, self.access)
        for folder in (
            *self._tokenizer_folders.values(),
            *(profile.tokenizer for profile in self.profiles.values()),
        ):
            yield from Path(folder).glob("*token*")
            yield from (Path(folder, name) for name in ("config.json", "vocab.json", "merges.txt"))
