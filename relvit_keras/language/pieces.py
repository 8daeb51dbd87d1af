"""A question's words as the word pieces that a BERT-like text encoder reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras._lazy import naming_missing_packages
from relvit_keras.errors import InputError

START, END, UNKNOWN_PIECE = "[CLS]", "[SEP]", "[UNK]"
CONTINUES = "##"
NOTHING = -1  # Pads the pieces, and stands for the word of a piece that has none.
MOST_CHARACTERS = 100  # As in BERT, a longer word is one unknown piece.
_PIECES_FOR_EACH_WORD = 4


@dataclass(frozen=True)
class WordPieces:
    """BERT's uncased tokenizer, run on words that are already split.

    Attributes:
        vocabulary: Each piece, in the order of its id.
        max_length: The most pieces that the text encoder has positions for.
    """

    vocabulary: Sequence[str] = field(repr=False)
    max_length: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "vocabulary", tuple(self.vocabulary))
        if missing := [name for name in (START, END, UNKNOWN_PIECE) if name not in self.ids]:
            raise InputError(f"the text encoder's vocabulary has no {missing[0]}")

    @cached_property
    def ids(self) -> dict[str, int]:
        return {piece: index for index, piece in enumerate(self.vocabulary)}

    def length(self, max_words: int) -> int:
        """The most pieces of a question, with the two that mark its start and its end."""
        return min(2 + _PIECES_FOR_EACH_WORD * max_words, self.max_length)

    def encode(self, questions: Sequence[Sequence[str]], max_words: int) -> NDArray[np.int32]:
        """(B, length, 2): each piece's id, and the index of its word."""
        length = self.length(max_words)
        pieces = np.full((len(questions), length, 2), NOTHING, np.int32)
        for row, words in zip(pieces, questions, strict=True):
            found = self.tokenizer.encode(list(words), is_pretokenized=True)
            inner = list(zip(found.ids, found.word_ids, strict=True))[: length - 2]
            row[: len(inner) + 2] = [(self.ids[START], NOTHING), *inner, (self.ids[END], NOTHING)]
        return pieces

    @cached_property
    @naming_missing_packages()
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        model = models.WordPiece(
            self.ids, unk_token=UNKNOWN_PIECE, max_input_chars_per_word=MOST_CHARACTERS
        )
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return tokenizer
