"""One pytest process's view of the run: what the options name, loaded once."""

import os
from dataclasses import asdict
from pathlib import Path

import pytest

from kvconform.cases.case import Case, load_cases
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.workload import Workload, load_workload
from kvconform.engines.probes import PROBE_SETTINGS
from kvconform.engines.setup import ServerSpec
from kvconform.engines.target import Target, resolve_target
from kvconform.errors import InputError
from kvconform.estimates.releases import parse_version
from kvconform.models.profiles import Profile, built_in_profiles
from kvconform.models.tokenizer import Tokenizer, profile_tokenizer
from kvconform.plugin.deviations import load_deviations
from kvconform.support.documents import Document, suggestion
from kvconform.support.files import reading, user_path
from kvconform.support.places import BUILT_IN_CASES


def profile_of(subject: Case | Profile) -> Profile:
    return subject.profile if isinstance(subject, Case) else subject


class Suite:
    def __init__(self, config: pytest.Config) -> None:
        self.options = options = config.option
        self._here = config.invocation_params.dir
        default = self._here / "cases" if (self._here / "cases").is_dir() else BUILT_IN_CASES
        self.case_paths = [self.path(name) for name in options.cases] or [default]
        self.cases = load_cases(self.case_paths)
        self.profiles = self._profiles()
        self.access = TraceAccess(tuple(map(self.path, options.trace_dir)), options.download)
        self.deviations = (
            load_deviations(self.path(options.known_deviations)) if options.known_deviations else []
        )
        self._tokenizer_folders = self._parse_tokenizers()
        self._tokenizers: dict[str, Tokenizer] = {}
        self._workloads: dict[str, Workload] = {}
        self._refuse_unusable_options()

        # Workers take the controller's word, so that all of them collect the same checks.
        told = getattr(config, "workerinput", {}).get("kvconform")
        if told:
            self.target = Target(**told["target"]) if told["target"] else None
        else:
            self.target = resolve_target(
                options.vllm,
                options.vllm_python,
                options.vllm_url,
                options.lmcache,
                options.lmcache_url,
                options.engine_timeout,
            )
        self.owner_pid: int | None = told["pid"] if told and told["pid"] == os.getppid() else None

    def for_workers(self) -> Document:
        return {"target": asdict(self.target) if self.target else None, "pid": os.getpid()}

    def path(self, name: str) -> Path:
        return self._here / user_path(name)

    def tokenizer(self, profile: Profile) -> Tokenizer:
        if profile.name not in self._tokenizers:
            folder = self._tokenizer_folders.get(profile.name)
            self._tokenizers[profile.name] = profile_tokenizer(
                profile, folder, self.options.trust_remote_code
            )
        return self._tokenizers[profile.name]

    def workload(self, case: Case) -> Workload:
        if case.id not in self._workloads:
            self._workloads[case.id] = load_workload(case, self.access)
        return self._workloads[case.id]

    def server_for(self, subject: Case | Profile) -> ServerSpec:
        # The user's server is one and the same, whatever settings a case would like.
        if isinstance(subject, Profile) or self.options.vllm_url:
            return ServerSpec(profile_of(subject), PROBE_SETTINGS)
        return ServerSpec(subject.profile, subject.engine, subject.lmcache)

    @property
    def recorded_log(self) -> Path | None:
        """With a running server, --vllm-log is that server's log instead."""
        return (
            self.path(self.options.vllm_log) if self.options.vllm_log and not self.options.vllm_url else None
        )

    @property
    def outputs(self) -> list[Path | None]:
        """The record, the HTML page and the Markdown."""
        names = (self.options.run_record, self.options.report_html, self.options.report_markdown)
        return [self.path(name) if name else None for name in names]

    def _profiles(self) -> dict[str, Profile]:
        profiles: dict[str, Profile] = {}
        for case in self.cases:
            other = profiles.setdefault(case.profile.name, case.profile)
            if (other, other.config) != (case.profile, case.profile.config):
                raise InputError(f"{case.path}: model: two different profiles are named {case.profile.name}")
        return profiles

    def _parse_tokenizers(self) -> dict[str, str]:
        folders, known = {}, sorted({*self.profiles, *built_in_profiles()})
        for given in self.options.tokenizer:
            name, _, folder = given.partition("=")
            if not folder:
                raise InputError(
                    f"--tokenizer {given}: write it as PROFILE=PATH, such as {known[0]}=./tokenizer"
                )
            if name not in known:
                raise InputError(
                    f"--tokenizer {given}: no profile is named {name!r}. {suggestion(name, known)}"
                )
            folders[name] = str(self.path(folder))
        return folders

    def _refuse_unusable_options(self) -> None:
        """Now, and not after a run of minutes."""
        options = self.options
        if options.assume_rules:
            parse_version(options.assume_rules)
        if options.vllm_log:
            with reading(self.path(options.vllm_log)):
                self.path(options.vllm_log).open("rb").close()
        if options.vllm_arg and not (options.vllm or options.vllm_python):
            raise InputError("--vllm-arg is for servers that kvconform starts: give --vllm or --vllm-python")
        for path in filter(None, self.outputs):
            nearest = next(parent for parent in path.parents if parent.exists())
            if (
                path.is_dir()
                or not nearest.is_dir()
                or not os.access(path if path.exists() else nearest, os.W_OK)
            ):
                raise InputError(f"{path}: cannot write a file there")


SUITE = pytest.StashKey[Suite]()
