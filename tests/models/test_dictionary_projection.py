"""The dictionary as the projection, against its definition written out in NumPy."""

from collections import defaultdict

import keras
import numpy as np
import pytest
from keras import ops
from scipy import special

import relvit_keras as rk
from relvit_keras.layers.dictionary import PooledDictionary
from relvit_keras.losses import InteractionLoss
from relvit_keras.models import RelViT
from tests.helpers import (
    CLASSES,
    assert_all_close,
    functional_model,
    quick_compiler,
    random_batch,
    small_backbone,
    to_numpy,
    values,
)

INPUTS, LABELS = random_batch()


def relvit(backbone=None, kind=RelViT, jit_compile=False, **options):
    keras.utils.set_random_seed(0)
    task_model = functional_model(backbone or small_backbone())
    model = kind(task_model, CLASSES, projection="dictionary", **options)
    model.compile(keras.optimizers.SGD(0.05), InteractionLoss(), jit_compile=jit_compile)
    return model


def cosines(vectors, keys):
    """From the keys' mean."""
    vectors, keys = vectors - keys.mean(axis=0), keys - keys.mean(axis=0)
    lengths = np.linalg.norm(vectors, axis=-1)[..., None] * np.linalg.norm(keys, axis=-1)
    return vectors @ keys.T / lengths


def cross_entropy(student, target, keys):
    logs = special.log_softmax(cosines(student, keys) / 0.1, axis=-1)
    return -(special.softmax(cosines(target, keys) / 0.07, axis=-1) * logs).sum(axis=-1).mean()


def local_loss(student, target, keys):
    directions = target / np.linalg.norm(target, axis=-1, keepdims=True)
    nearest = np.einsum("bnc,bmc->bnm", student, directions).argmax(axis=-1)
    keys = np.repeat(keys, 1024 // len(keys), axis=0)
    return cross_entropy(student, np.take_along_axis(target, nearest[..., None], 1), keys)


def concept_loss(student, concepts, entries):
    """`entries` are (concept, tokens)."""
    keys = np.stack([tokens.max(axis=0) for _, tokens in entries])
    logs = special.log_softmax(cosines(student.max(axis=1), keys) / 0.1, axis=-1)
    own = [[i for i, (concept, _) in enumerate(entries) if concept in row] for row in concepts]
    return -np.mean([row[places].mean() if places else 0 for row, places in zip(logs, own)])  # noqa: B905


def tokens_of(backbone, images):
    return to_numpy(backbone(images)).reshape(len(images), -1, 6).astype("float64")


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("symmetric", "jit_compile"),
    [
        pytest.param(True, False, marks=pytest.mark.slow_on("jax")),
        pytest.param(False, True, marks=pytest.mark.quick_on("tensorflow", "jax")),
    ],
)
def test_the_logged_losses_follow_their_definition(symmetric, jit_compile):
    backbone, options = small_backbone(), {"symmetric": symmetric, "jit_compile": jit_compile}
    # Two of the three queues fill, so that 1,024 tokens hold each of the entries' equally often.
    model = relvit(backbone, mode="relvit+esvit", alpha=0.3, queue_size=1, momentum=1.0, **options)
    teacher = keras.models.clone_model(backbone)
    teacher.set_weights(backbone.get_weights())
    queues, directions = {}, (1, 0) if symmetric else (1,)

    for step in range(3):
        inputs, labels = random_batch(rows=4, seed=step)
        concepts = np.int32([0, 2, -1, 2])
        inputs["concepts"] = concepts[:, None]
        own = np.concatenate([tokens_of(teacher, inputs["image"])] * len(directions))
        ours = np.concatenate([tokens_of(backbone, inputs["views"][:, s]) for s in directions])
        task_loss = float(InteractionLoss()(labels, model.task_model(inputs["image"])))
        model.reset_metrics()
        with quick_compiler():
            logs = model.train_on_batch(inputs, labels, return_dict=True)

        if queues:
            entries, asked = np.stack(list(queues.values())), np.tile(concepts, len(directions))
            stored = np.stack([queues.get(asked[row], x) for row, x in enumerate(own)])
            expected = {
                "concept_global_loss": concept_loss(ours, asked[:, None], list(queues.items())),
                "concept_local_loss": local_loss(ours, stored, entries.reshape(-1, 6)),
                "view_global_loss": cross_entropy(ours.max(1), own.max(1), entries.max(1)),
                "view_local_loss": local_loss(ours, own, entries.reshape(-1, 6)),
            }
            total = {"loss": task_loss + 0.3 * sum(expected.values()), "task_loss": task_loss}
            assert logs == pytest.approx(expected | total, abs=2e-3)
        queues |= {concept: own[row] for row, concept in enumerate(concepts) if concept >= 0}


@pytest.mark.parametrize("multi_hot", [False, True])
def test_every_entry_of_each_of_an_images_concepts_is_a_target(multi_hot):
    backbone = small_backbone()
    model = relvit(backbone, queue_size=3, momentum=1.0, local_loss=False)
    first, labels = random_batch(rows=5, seed=1)  # The concepts 0, 1, 2, 0, 1: no queue fills.
    entries = list(zip(first["concepts"][:, 1], tokens_of(backbone, first["image"]), strict=True))
    model.train_on_batch(first, labels)

    concepts = np.int32([[0, 2], [1, -1], [-1, -1], [2, 1]])
    given = (concepts[..., None] == np.arange(CLASSES)).any(axis=1) if multi_hot else concepts
    expected = concept_loss(tokens_of(backbone, INPUTS["views"][:, 1]), concepts, entries)
    model.reset_metrics()
    logs = model.train_on_batch(INPUTS | {"concepts": given}, LABELS, return_dict=True)
    assert logs["concept_global_loss"] == pytest.approx(expected, abs=1e-4)


def test_an_empty_dictionary_teaches_nothing():
    outcomes = []
    for alpha in (0.0, 1.0):
        model = relvit(alpha=alpha, mode="relvit+esvit")
        model.train_on_batch(INPUTS, LABELS)
        first = values(model.trainable_weights)
        model.train_on_batch(INPUTS, LABELS)
        outcomes.append((first, values(model.trainable_weights)))
    assert_all_close(outcomes[0][0], outcomes[1][0], atol=1e-7)
    assert np.abs(outcomes[0][1][0] - outcomes[1][1][0]).max() > 1e-3


@pytest.mark.every_backend
@pytest.mark.slow_on("jax")
def test_a_token_of_zeros_leaves_the_weights_finite():
    model = relvit(
        keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(6, 4, 4)], name="backbone")
    )
    views = INPUTS["views"].copy()
    views[:, :, :4, :4] = 0
    model.train_on_batch(INPUTS | {"views": views}, LABELS)
    assert all(np.isfinite(weight).all() for weight in values(model.weights))


@pytest.mark.every_backend
def test_sampled_tokens_come_from_all_entries_and_from_no_empty_place():
    dictionary, seen = PooledDictionary(5, queue_size=3), defaultdict(int)
    named = np.arange(1, 1 + 7 * 4, dtype="float32").reshape(7, 4, 1)
    dictionary.write(named, np.int32([4, 1, 1, 4, 1, 1, 3]))  # The second is dropped.
    kept = set(np.delete(named, 1, axis=0).flat)
    assert set(to_numpy(dictionary.sample_tokens(24)).flat) == kept

    for _ in range(24):  # A sample that is smaller than the dictionary moves on with each write.
        dictionary.write(named[6:], np.int32([3]))
        for token in to_numpy(dictionary.sample_tokens(4)).flat:
            seen[token] += 1
    assert seen.keys() <= kept and len(seen) > 20


def test_a_step_reads_a_bounded_part_of_the_dictionary(monkeypatch):
    read = []
    for name in ("read_rows", "read_cells"):
        function = getattr(rk.backend, name)
        monkeypatch.setattr(rk.backend, name, lambda *a, f=function: read.append(f(*a)) or read[-1])
    model = RelViT(functional_model(small_backbone()), 1615, projection="dictionary")
    model.compile("sgd", InteractionLoss(), run_eagerly=True, jit_compile=False)
    model.train_on_batch(INPUTS, LABELS)
    assert {tuple(part.shape[1:]) for part in read} == {(6,), (4, 6)}
    assert {part.shape[0] for part in read} <= {1024, 4, None}


def test_the_views_stay_out_of_batch_norms_statistics():
    means = []
    for mode in ("none", "relvit"):
        keras.utils.set_random_seed(0)
        model = relvit(backbone := small_backbone(batch_norm=True), mode=mode)
        model.train_on_batch(INPUTS, LABELS)
        means.append(values([backbone.layers[2].moving_mean]))
    assert np.abs(means[0]).max() > 1e-3
    assert_all_close(*means, atol=1e-6)


def test_it_adds_no_trainable_weight_and_trains_on_from_a_file(tmp_path):
    model = relvit(queue_size=1)
    model.fit(INPUTS, LABELS, epochs=2, shuffle=False, verbose=0)
    assert len(model.trainable_weights) == len(model.task_model.trainable_weights)
    model.save(tmp_path / "model.keras")
    loaded = rk.load_model(tmp_path / "model.keras")
    assert (loaded.alpha, loaded.auxiliary.teacher.momentum) == (1.0, 0.997)
    for one in (model, loaded):
        one.fit(INPUTS, LABELS, shuffle=False, verbose=0)
    assert_all_close(values(loaded.weights), values(model.weights), atol=1e-6)


def test_the_teacher_sees_the_image_and_the_student_a_view_of_any_size():
    classifier = rk.models.InteractionClassifier(small_backbone(size=None), list("abc"))
    model = RelViT(classifier, CLASSES, projection="dictionary", dictionary_dtype="float16")
    model.compile("sgd", InteractionLoss())
    images = random_batch(size=16)[0]["image"]
    model.evaluate({"image": images}, LABELS, verbose=0)
    losses = model.fit(INPUTS | {"image": images}, LABELS, epochs=2, verbose=0).history["loss"]
    assert tuple(model.auxiliary.dictionary.slots.shape[1:]) == (16, 6)
    assert np.isfinite(losses).all()


def test_an_override_can_build_on_the_losses():
    class Halved(RelViT):
        def compute_global_loss(self, student_tokens, target_tokens):
            return super().compute_global_loss(student_tokens, target_tokens) / 2

    outcomes = []
    for kind, alpha in ((Halved, 1.0), (RelViT, 0.5)):
        model = relvit(kind=kind, alpha=alpha, local_loss=False, queue_size=1)
        model.fit(INPUTS, LABELS, epochs=3, shuffle=False, verbose=0)
        outcomes.append(values(model.weights))
    assert_all_close(*outcomes, atol=1e-5)
    with pytest.raises(rk.InputError, match="only inside compute_loss"):
        model.compute_global_loss(*[ops.ones((1, 4, 6))] * 2)


def test_it_takes_no_adaptive_schedule():
    with pytest.raises(rk.InputError, match="Leave the schedule out"):
        relvit(schedule="adaptive")
    with pytest.raises(rk.InputError, match="Leave the schedule out"):
        rk.training.Settings(aux_projection="dictionary", aux_schedule="adaptive")
