"""Sessions for a request log that names none."""

from collections import defaultdict

from kvconform.support.documents import Document


def history_of(messages: list[Document]) -> tuple[int, ...]:
    """A hash of each start of the conversation. System prompts are left out, since they often change."""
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
    """A request goes on from the one whose messages it repeats furthest."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[int]] = defaultdict(list)
        """The sessions whose latest request ends there."""
        self._passed: dict[int, int] = {}
        self._count = 0

    def of(self, history: tuple[int, ...], is_first_turn: bool) -> int:
        known = [] if is_first_turn else [start for start in history if start in self._passed]
        if not known:
            session, self._count = self._count, self._count + 1
        elif self._waiting.get(known[-1]):
            session = self._waiting[known[-1]].pop(0)
        else:  # a retry, a branch, or a history that was edited
            session = self._passed[known[-1]]
        self._passed.update(dict.fromkeys(history, session))
        if history:
            self._waiting[history[-1]].append(session)
        return session
