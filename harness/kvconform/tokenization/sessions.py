"""Infers sessions for a request log that has no session ids."""

from collections import defaultdict

from kvconform.support.documents import Document


def history_of(messages: list[Document]) -> tuple[int, ...]:
    """Return a hash of each prefix of a conversation's messages.

    System prompts are left out, because they often change between turns.
    """
    chain = [0]
    for message in messages:
        if message["role"] not in ("system", "developer"):
            chain.append(
                hash(
                    (chain[-1], message["role"], str(message.get("content")), str(message.get("tool_calls")))
                )
            )
    return tuple(chain[1:])


class SessionFinder:
    """Assigns each request to the session of the earlier request whose messages it repeats furthest."""

    def __init__(self) -> None:
        self._sessions_ending_at: dict[int, list[int]] = defaultdict(list)
        """For each prefix hash, the sessions whose latest request ends with that prefix."""
        self._session_by_prefix: dict[int, int] = {}
        self._count = 0

    def assign(self, history: tuple[int, ...], is_first_turn: bool) -> int:
        """Return the session number of the next request, given its `history_of`."""
        known = [] if is_first_turn else [prefix for prefix in history if prefix in self._session_by_prefix]
        if not known:
            session = self._count
            self._count += 1
        elif self._sessions_ending_at.get(known[-1]):
            session = self._sessions_ending_at[known[-1]].pop(0)
        else:  # The request is a retry or a branch, or its history was edited.
            session = self._session_by_prefix[known[-1]]
        self._session_by_prefix.update(dict.fromkeys(history, session))
        if history:
            self._sessions_ending_at[history[-1]].append(session)
        return session
