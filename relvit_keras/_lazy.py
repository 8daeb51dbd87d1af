"""Lazy exports, so that importing a package leaves the choice of backend open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_PIP_NAMES = {
    "PIL": "pillow",
    "grpc": "tensorflow-serving-api",
    "keras_hub": "'keras-hub<0.33'",
    "lazy_loader": "lazy-loader",
    "sklearn": "scikit-learn",
    "tensorflow_serving": "tensorflow-serving-api",
} | {
    name: name
    for name in (
        "filelock", "huggingface_hub", "jax", "jinja2", "joblib", "loky", "matplotlib", "msgspec",
        "platformdirs", "requests", "safetensors", "scipy", "sentencepiece", "spacy", "tabulate",
        "tensorboard", "tensorflow", "tokenizers", "torch", "tqdm",
    )
}  # fmt: skip


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """Say what to install, since the layers and models may be here without all else."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not (package := _PIP_NAMES.get((error.name or "").partition(".")[0])):
            raise
        message = f"this needs a package that is not installed: pip install {package}"
        raise ModuleNotFoundError(message, name=error.name) from error


def attach(package: str, file: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, for the names that its `__init__.pyi` imports.

    lazy-loader is imported at the first such name, so that the package's own modules load where
    only Keras is installed.
    """

    @cache
    @naming_missing_packages()
    def attached() -> tuple[Callable[[str], Any], Any, list[str]]:
        import lazy_loader

        return lazy_loader.attach_stub(package, file)

    @naming_missing_packages()
    def resolve(name: str) -> Any:
        if name == "__all__":
            return attached()[2]
        if name.startswith("_"):  # Tools probe every module for such names.
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return attached()[0](name)

    return resolve, lambda: list(attached()[2])
