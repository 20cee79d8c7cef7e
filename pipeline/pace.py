"""The time that a run still needs, as far as the lines that have finished can tell."""

from collections import deque

_RECENT_S = 120.0


class Pace:
    """Checking an earlier answer is far quicker than giving one, so each has a rate of its own. It knows no clock."""

    def __init__(self, lines: int, with_earlier_answer: int) -> None:
        self._new_left, self._earlier_left = lines - with_earlier_answer, with_earlier_answer
        self._kept = self._outdated = 0
        self._checking_s = self._answering_s = 0.0
        self._answered = 0
        # Only recent answers count, so that a start which came from the cache is forgotten.
        self._marks: deque[tuple[float, int]] = deque([(0.0, 0)])  # seconds spent answering, and answers by then

    def observe(self, seconds: float, had_earlier_answer: bool, is_kept: bool, is_answered: bool) -> None:
        """Of a line that finished `seconds` after the run's start."""
        self._earlier_left -= had_earlier_answer
        self._new_left -= not had_earlier_answer
        self._kept += is_kept
        self._outdated += had_earlier_answer and not is_kept
        if is_kept:
            self._checking_s = seconds - self._answering_s
        elif is_answered:
            self._answering_s, self._answered = seconds - self._checking_s, self._answered + 1
            if self._answering_s - self._marks[-1][0] >= 1:
                self._marks.append((self._answering_s, self._answered))
            while len(self._marks) > 2 and self._answering_s - self._marks[1][0] >= _RECENT_S:
                self._marks.popleft()

    @property
    def seconds_left(self) -> float | None:
        """None until there is an answer to go by."""
        if not self._answered:
            return None
        since_s, answered_before = self._marks[0]
        answer_s = (self._answering_s - since_s) / (self._answered - answered_before)
        outdated = self._earlier_left * self._outdated / max(1, self._kept + self._outdated)
        check_s = self._checking_s / max(1, self._kept)
        return (self._new_left + outdated) * answer_s + (self._earlier_left - outdated) * check_s
