"""Why a model does not convert, without the pages of traceback that a converter gives."""

from collections.abc import Collection

from relvit_keras.errors import InputError, some_of

_MOST_CHARACTERS = 300


class Refusal(InputError):
    """`lacking` holds the TensorFlow ops that the runtime has nothing for, if that is the cause."""

    def __init__(self, message: str, lacking: Collection[str] = ()) -> None:
        super().__init__(message)
        self.lacking = set(lacking)


def refusal(runtime: str, lacking: Collection[str], error: Exception | None = None) -> Refusal:
    if lacking:
        reason = f"it has no counterpart of the TensorFlow op {some_of(sorted(set(lacking)))}"
    else:
        reason = str(error).strip().partition("\n")[0][:_MOST_CHARACTERS]
    return Refusal(
        f"nothing was exported: {runtime} can't run this model: {reason}. Export a SavedModel",
        lacking,
    )
