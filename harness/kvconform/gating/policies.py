"""The choice of the policy that `gate` and `compare` follow."""

from pathlib import Path

from kvconform.cases.loading import POLICY_FILE, is_policy
from kvconform.errors import InputError
from kvconform.records.policy import Policy, load_policy
from kvconform.support.files import user_path


def choose_policy(named: Path | None, cases: list[str]) -> Policy:
    """Load the policy that --policy names, or else the one in the cases' folder, or else the default."""
    if named:
        return load_policy(named)
    folders = [path if path.is_dir() else path.parent for path in map(user_path, cases or ["cases"])]
    candidates = [folder / POLICY_FILE for folder in folders]
    found = {path.resolve(): path for path in candidates if is_policy(path)}
    if len(found) > 1:
        raise InputError(
            f"the cases have several policies: {', '.join(map(str, found.values()))}. Give --policy."
        )
    return load_policy(*found.values()) if found else Policy()
