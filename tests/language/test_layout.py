import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relvit_keras import InputError
from relvit_keras.language import QuestionEncoder, layout_from_heads, layouts
from tests.standins import CLEVR_FORMS


def groups(words, level):
    numbers = dict.fromkeys(number for number in level if number >= 0)
    return [" ".join(np.array(words)[np.equal(level, number)]) for number in numbers]


def assert_groups_only_merge_into_one(layout):
    together = layout[..., :, None] == layout[..., None, :]
    assert (together[..., :-1, :, :] <= together[..., 1:, :, :]).all()
    for level in layout[..., -1, :].reshape(-1, layout.shape[-1]):
        assert len(set(level) - {-1}) == 1


def test_the_papers_example():
    (words,), (layout,) = layouts(["Are there more gray objects than tiny cylinders?"], 4, 10)
    assert "than tiny cylinders" in groups(words, layout[0])
    assert words[8:].tolist() == ["", ""]
    assert (layout[:, 8:] == -1).all()


@pytest.mark.parametrize(
    ("source", "count"), [("generated", 8), pytest.param("published", 2000, marks=pytest.mark.slow)]
)
def test_clevr_groups_only_merge_into_one(source, count, request):
    if source == "published":
        path = request.getfixturevalue("test_data") / "data/clevr/val_questions_2000.jsonl"
        questions = [json.loads(line)["question"] for line in path.read_text().splitlines()]
    else:
        questions = [question.format("red") for _, question, _ in CLEVR_FORMS]
    for prune in (False, True):
        words, layout = layouts(questions, 4, 46, prune=prune)
        assert layout.shape == (count, 4, 46)
        assert_groups_only_merge_into_one(layout)
        assert ((layout[:, 0] >= 0) == (words != "")).all() != prune


def test_a_tall_tree_gives_its_top_levels():
    chain = [1, 2, 3, 4, 4]
    assert [groups(list("abcde"), level) for level in layout_from_heads(chain, 2)] == [
        ["a b c d", "e"],
        ["a b c d e"],
    ]
    assert groups(list("abcde"), layout_from_heads(chain, 6)[0]) == ["a b", "c", "d", "e"]


def test_every_small_forest_merges_into_one():
    forests = 0
    for heads in itertools.product(range(4), repeat=4):
        try:
            layout = layout_from_heads(heads, 2)
        except InputError as error:
            assert "loop" in str(error)
        else:
            forests += 1
            assert_groups_only_merge_into_one(layout)
    assert forests == 5**3  # Cayley's count.


@st.composite
def trees(draw):
    order = draw(st.permutations(range(draw(st.integers(1, 20)))))
    heads = {word: draw(st.sampled_from(order[: max(1, n)])) for n, word in enumerate(order)}
    return [heads[word] for word in sorted(heads)]


@given(trees(), st.integers(1, 6), st.integers(0, 3))
def test_any_trees_groups_are_whole_subtrees_or_single_words(heads, layers, padding):
    layout = layout_from_heads(heads + [-1] * padding, layers)
    assert (layout[:, len(heads) :] == -1).all()
    assert_groups_only_merge_into_one(layout)

    def subtree(top):
        below = [word for word, head in enumerate(heads) if head == top != word]
        return {top}.union(*map(subtree, below))

    allowed = [group for word in range(len(heads)) for group in ({word}, subtree(word))]
    for level in layout:
        assert all(set(np.flatnonzero(level == n)) in allowed for n in set(level) - {-1})


def test_padding_stays_and_wrong_heads_are_refused():
    assert layout_from_heads([1, 1, -1], 1).tolist() == [[1, 1, -1]]
    assert layout_from_heads([], 2).shape == (2, 0)
    with pytest.raises(InputError, match="word 1 has the head 2"):
        layout_from_heads([0, 2], 1)


def test_pruning_keeps_nouns_and_colours():
    (words,), (layout,) = layouts(["Is the big cube left of the red ball?"], 3, 9, prune=True)
    kept = set(words[layout[0] >= 0])
    assert {"cube", "red", "ball"} <= kept
    assert kept.isdisjoint({"the", "big", "of"})


def test_odd_questions_work():
    questions = ["", " ?! ", "Why?", "There is a ball. Is it red?", "Don't 3.5 T-shirts fit?"]
    words, layout = layouts(questions, 3, 7)
    assert (words != "").sum(axis=1).tolist() == [0, 0, 1, 7, 7]
    assert ((layout >= 0) == (words != "")[:, None]).all()
    assert_groups_only_merge_into_one(layout[2:])


def test_a_long_question_is_refused_in_a_request_and_parsed_whole_for_training():
    long = "Is the cube " + "left of the ball " * 9
    with pytest.raises(InputError, match="has 39 words, and the model reads 8"):
        layouts([long], 3, 8)
    with pytest.warns(UserWarning, match="1 of 2 questions were cut to 8 words, the first being"):
        layout = QuestionEncoder((), 8, 3).encode(["Why?", long])["layout"]
    np.testing.assert_array_equal(layout[1], layouts([long], 3, 50)[1][0, :, :8])
