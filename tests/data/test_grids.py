from collections import Counter, defaultdict

import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.data import draw_grid_questions

CHANNELS = ["small", "large", "gray", "blue", "red", "green", "cube", "cylinder", "sphere"]
ASKED = {"size": slice(0, 2), "color": slice(2, 6), "shape": slice(6, 9)}
NOUNS = {"thing", *CHANNELS[6:]}
MOVES = {
    "above": np.eye(3, k=1).__matmul__,
    "below": np.eye(3, k=-1).__matmul__,
    "before": np.eye(3, k=-1).__rmatmul__,
    "after": np.eye(3, k=1).__rmatmul__,
}
UNSEEN = {"exists-2-hops": ("is", 1, 2), "and-1-hop": ("is", 2, 1)}


@pytest.fixture(scope="module")
def training():
    return draw_grid_questions(3000)


def cells_named(words, features):
    """Reads a clause from its end, with a mask of the cells that it may still mean."""
    mask = features.any(axis=-1) * 1.0
    for word in reversed(words):
        if word in MOVES:
            assert mask.sum() == 1, "a hop starts from one thing"
            mask = MOVES[word](mask) * features.any(axis=-1)
        elif word != "thing":
            mask = mask * features[..., CHANNELS.index(word)]
    return mask > 0


def answer_from_text(question, features):
    if question.startswith("what"):
        _, attribute, _, *words = question.split()
        (thing,) = features[cells_named(words, features)]
        values = CHANNELS[ASKED[attribute]]
        assert not set(values) & set(words[: [w in NOUNS for w in words].index(True) + 1])
        return values[thing[ASKED[attribute]].argmax()]
    clauses = question.removeprefix("is there ").split(" and ")
    return "yes" if all(cells_named(c.split(), features).any() for c in clauses) else "no"


def structure_of(question):
    words = question.split()
    return words[0], 1 + words.count("and"), sum(word in MOVES for word in words)


def layouts_of(grids):
    return rk.language.QuestionEncoder([], 10, 4).encode(grids.questions, grids.heads)["layout"]


@pytest.mark.parametrize("options", [{}, {"condition": "B"}, {"structures": list(UNSEEN)}])
def test_answers_follow_from_the_text_and_the_features(options):
    grids = draw_grid_questions(900, **options)
    assert list(map(answer_from_text, grids.questions, grids.features)) == [
        grids.ANSWERS[index] for index in grids.answers
    ]
    assert set(grids.features.any(axis=-1).sum(axis=(1, 2))) == {3, 4, 5, 6}
    assert max(len(question.split()) for question in grids.questions) == grids.MAX_WORDS


def test_cubes_and_cylinders_swap_their_colours(training):
    in_a, in_b = (
        np.einsum("nhws,nhwc->sc", grids.features[..., 6:], grids.features[..., 2:6]) > 0
        for grids in (training, draw_grid_questions(100, "B"))
    )
    assert in_a.tolist() == [[1, 1, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]]
    assert in_b.tolist() == in_a[[1, 0, 2]].tolist()


@pytest.mark.parametrize("name", UNSEEN)
def test_training_lacks_an_unseen_structure_but_none_of_its_words(training, name):
    unseen = draw_grid_questions(400, structures=[name])
    assert set(map(structure_of, unseen.questions)) == {UNSEEN[name]}
    assert set(map(structure_of, training.questions)) == {
        *[("what", 1, hops) for hops in (0, 1, 2)],
        *[("is", 1, 0), ("is", 1, 1), ("is", 2, 0)],
    }
    vocabulary = rk.language.build_vocabulary
    assert set(vocabulary(unseen.questions)) <= set(vocabulary(training.questions))
    assert 0.43 < np.mean(unseen.answers == unseen.ANSWERS.index("yes")) < 0.57


def test_each_word_hangs_where_the_grammar_puts_it():
    grids = draw_grid_questions(300, structures=["attribute-2-hops", *UNSEEN])
    for question, heads in zip(grids.questions, grids.heads, strict=True):
        words = question.split()
        nouns = [place for place, word in enumerate(words) if word in NOUNS]
        expected = [1, 2, 2] if words[0] == "what" else [0, 0]
        for place in range(len(expected), len(words)):
            earlier = [noun for noun in nouns if noun < place]
            if place not in nouns:
                expected.append(nouns[len(earlier)])
            elif not earlier:
                expected.append(words.index("is"))
            else:
                expected.append(earlier[0 if words[earlier[-1] + 1] == "and" else -1])
        assert heads == expected


def test_a_questions_length_does_not_give_its_layout(training):
    by_length = defaultdict(Counter)
    for question, layout in zip(training.questions, layouts_of(training), strict=True):
        by_length[len(question.split())][layout.tobytes()] += 1
    guessed = sum(max(counts.values()) for counts in by_length.values())
    assert guessed < 2 / 3 * len(training.questions)
    assert all(len(by_length[length]) > 1 for length in range(4, 10))


def test_scrambled_trees_keep_their_shapes_and_lose_their_words(training):
    def shape(heads, word=None):
        below = [i for i, head in enumerate(heads) if (head == i if word is None else head == word)]
        return sorted(shape(heads, i) for i in below if i != word)

    scrambled = training.scrambled()
    assert scrambled.questions == training.questions
    assert list(map(shape, scrambled.heads)) == list(map(shape, training.heads))
    assert np.mean(np.concatenate(scrambled.heads) == np.concatenate(training.heads)) < 0.2
    assert draw_grid_questions(50).scrambled().heads == scrambled.heads[:50]


def test_the_seed_decides_the_draw(training):
    assert draw_grid_questions(20).questions == training.questions[:20]
    assert draw_grid_questions(20, seed=1).questions != training.questions[:20]


@pytest.mark.parametrize(
    "options",
    [{"count": 0}, {"condition": "C"}, {"structures": "and"}, {"structures": ["or"]}],
    ids=str,
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(rk.InputError):
        draw_grid_questions(**{"count": 1} | options)
