"""Which policy `gate` and `compare` follow."""

from pathlib import Path

from kvconform.cases.loading import POLICY_FILE, is_policy
from kvconform.errors import InputError
from kvconform.records.policy import Policy, load_policy
from kvconform.support.files import user_path


def chosen_policy(named: Path | None, cases: list[str]) -> Policy:
    """The one that is named, else the one among the cases, else the default."""
    if named:
        return load_policy(named)
    places = [path if path.is_dir() else path.parent for path in map(user_path, cases or ["cases"])]
    found = {path.resolve(): path for place in places if is_policy(path := place / POLICY_FILE)}
    if len(found) > 1:
        raise InputError(
            f"the cases have several policies: {', '.join(map(str, found.values()))}. Give --policy."
        )
    return load_policy(*found.values()) if found else Policy()
