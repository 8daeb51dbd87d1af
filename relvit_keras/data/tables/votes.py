"""What each answer earns, where several people answered one question."""

from collections import Counter
from collections.abc import Sequence

from relvit_keras.errors import counted

_VQA_VOTES = 10
_USUAL_SHARE = 0.1


def poll_sizes(rows: Sequence[Sequence[str]], notes: list[str]) -> set[int]:
    """How long the lists of answers are that hold votes. Ten that all differ may be votes too.

    Among lists of what a picture shows, a rare `sofa|sofa|chair` is two sofas, and not two votes.
    """
    several = [row for row in rows if len(row) > 1]
    repeating = [row for row in several if len(set(row)) < len(row)]
    are_usual = len(repeating) >= _USUAL_SHARE * len(several)
    sizes = {len(row) for row in repeating if are_usual or len(row) >= _VQA_VOTES}
    if odd := [r for r in repeating if len(r) not in sizes and min(vote_scores(r).values()) < 1]:
        notes.append(
            f"an answer is repeated in {counted(len(odd), 'row')}, as in {'|'.join(odd[0])!r}. So "
            "few repeats are not taken for votes, and any of a row's answers is right"
        )
    return sizes


def vote_scores(votes: Sequence[str]) -> dict[str, float]:
    """VQA's rule: of ten votes, one earns 0.3, two 0.6, three 0.9 and four or more 1.

    More than ten count by their share. Of fewer than ten, the commonest answer earns 1 and the
    others in proportion, so that two people who agree are not a weak answer.
    """
    counts = Counter(votes)
    most = max(len(votes), _VQA_VOTES)
    scores = {answer: min(1.0, 3 * counts[answer] / most) for answer in sorted(counts)}
    best = max(scores.values()) if len(votes) < _VQA_VOTES else 1.0
    return {answer: score / best for answer, score in scores.items()}
