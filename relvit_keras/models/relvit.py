"""RelViT: Algorithm 1 of Ma et al., ICLR 2022. Read from `RelViT.train_step` down."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Self

import keras
from keras import ops
from keras.layers import TorchModuleWrapper

from relvit_keras import backend
from relvit_keras._typing import Shape, Tensor
from relvit_keras.backend.base import Apart, Gradients, Logs
from relvit_keras.backend.internals import all_layers
from relvit_keras.choices import MODES, PROJECTIONS, QUEUE_SIZE, SCHEDULES, require_schedule_suits
from relvit_keras.errors import InputError, require_boolean, require_choice, require_positive
from relvit_keras.layers.dictionary import (
    ConceptFeatureDictionary,
    PooledDictionary,
    as_concept_ids,
)
from relvit_keras.layers.parts import as_tokens
from relvit_keras.models import wrapping
from relvit_keras.models.auxiliary import AuxiliaryTasks, keeping_statistics
from relvit_keras.models.projections import Projection, ThroughDictionary, ThroughHeads
from relvit_keras.models.schedule import AdaptiveSchedule, Planner, TeacherWatch

_SWITCHES = ("global_loss", "local_loss", "symmetric")
_TO_OVERRIDE = (
    "For a loss of your own, subclass RelViT and override compute_global_loss or compute_local_loss"
)


@keras.saving.register_keras_serializable(package="relvit_keras")
class RelViT(backend.BaseModel):
    """Trains `model` on `task loss + alpha * (global loss + local loss)`.

    The two auxiliary losses draw the backbone's features for an image toward a moving-average
    teacher's features for an earlier image with the same concept. Only training changes:
    `evaluate` and `predict` run `task_model` alone, and that is the model to deploy.

    A training batch is `({"image", "views", "concepts", ...}, y)`, with pixels from 0 to 255,
    `views` (B, 2, H, W, 3) and `concepts` (B, M): ids padded with -1, or multi-hot with a
    column for each concept. All keys but those two go to the task model.

    To try a loss of your own, override `compute_global_loss` or `compute_local_loss`.

    From Ma et al., "RelViT", ICLR 2022.

    Args:
        model: The task model: Functional, Sequential or subclassed.
        num_concepts: Concept ids run from 0 to this, exclusive.
        backbone: The sub-model that maps pixels to (B, N, C) or (B, H, W, C), or its attribute
            or layer name. By default `model.backbone`.
        mode: `"relvit"`; `"esvit"`, whose targets come from the image's other view;
            `"relvit+esvit"`; `"dino"`, which is EsViT's global loss alone; or `"none"`.
        projection: What turns tokens into the distributions that the losses compare. `"mlp"` is the
            paper's pair of learned heads. `"dictionary"` is ours, for a pretrained backbone: it
            takes cosines with the dictionary's entries, and its teacher sees the task's own image.
        view_loss: Also take the task's loss on the student's view, and average the two. It works
            in any mode. The labels must hold for the views.
        alpha: The weight of the auxiliary losses. By default 0.1, or 1 with the dictionary.
        schedule: `"paper"` applies them in full from the first update. `"adaptive"` is for `"mlp"`
            in a short run: it warms up the heads, keeps their gradient on the backbone under the
            task's, keeps the views out of batch norm's moving statistics, and fits the teacher's
            momentum to the length of `fit`, unless you change `momentum`.
        global_loss: False leaves out the loss on max-pooled tokens.
        local_loss: False leaves out the loss on matched tokens.
        symmetric: Also swap the student's view with the teacher's, and average.
        queue_size: How many images the dictionary keeps for each concept.
        sampling: How it picks among them: `"most_recent"` or `"uniform"`.
        dictionary_dtype: `"float16"` halves the dictionary's memory.
        momentum: The teacher's EMA momentum. By default 0.999, or 0.997 with the dictionary.
        teacher_temperature: Sharpens the targets. By default 0.04, or 0.07 with the dictionary.
        global_temperature: The student's temperature in the global loss.
        local_temperature: The student's temperature in the local loss.
        seed: Seeds the draws of concepts and of dictionary entries.

    Example:

    >>> backbone = rk.backbones.from_preset("tiny", image_size=32)
    >>> model = RelViT(rk.models.InteractionClassifier(backbone, ["cat", "dog"]), num_concepts=2)
    >>> model.compile("adam", loss=rk.losses.InteractionLoss())
    >>> views = keras.random.uniform((2, 2, 32, 32, 3), maxval=255)
    >>> batch = {"image": views[:, 0], "views": views, "concepts": ops.array([[0], [1]])}
    >>> sorted(model.train_on_batch(batch, ops.eye(2), return_dict=True))
    ['concept_global_loss', 'concept_local_loss', 'loss', 'task_loss', 'teacher_entropy']
    """

    def __init__(
        self,
        model: keras.Model,
        num_concepts: int,
        backbone: keras.Layer | str | None = None,
        *,
        mode: str = "relvit",
        projection: str = "mlp",
        view_loss: bool = False,
        alpha: float | None = None,
        schedule: str = "paper",
        global_loss: bool = True,
        local_loss: bool = True,
        symmetric: bool = False,
        queue_size: int = QUEUE_SIZE,
        sampling: str = "most_recent",
        dictionary_dtype: str = "float32",
        momentum: float | None = None,
        teacher_temperature: float | None = None,
        global_temperature: float = 0.1,
        local_temperature: float = 0.1,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        # A backbone may have been frozen since it trained, and its file must still open.
        is_reopened = kwargs.pop("reopened", False)
        # The task model's policy, so that `compile` scales the loss if that is float16.
        kwargs.setdefault("dtype", model.dtype_policy)
        super().__init__(autocast=False, **kwargs)  # The task model casts its own inputs.
        require_choice("projection", projection, list(PROJECTIONS))
        usual = PROJECTIONS[projection]
        alpha = usual.alpha if alpha is None else alpha
        momentum = usual.momentum if momentum is None else momentum
        if teacher_temperature is None:
            teacher_temperature = usual.teacher_temperature
        temperatures = {
            "teacher_temperature": teacher_temperature,
            "global_temperature": global_temperature,
            "local_temperature": local_temperature,
        }
        require_choice("mode", mode, list(MODES))
        require_choice("schedule", schedule, SCHEDULES)
        require_schedule_suits(projection, schedule)
        require_boolean(view_loss=view_loss)
        require_boolean(
            _TO_OVERRIDE, global_loss=global_loss, local_loss=local_loss, symmetric=symmetric
        )
        require_positive(**temperatures)
        if not (alpha >= 0 and 0 <= momentum <= 1):
            raise InputError(f"need alpha >= 0 and 0 <= momentum <= 1; got {alpha} and {momentum}")
        wanted = {"global": global_loss, "local": local_loss}
        terms = [(source, scope) for source, scope in MODES[mode] if wanted[scope]]

        self.task_model = model
        self.alpha = alpha
        self._options = temperatures | {
            "num_concepts": num_concepts,
            "mode": mode,
            "projection": projection,
            "view_loss": bool(view_loss),
            "schedule": schedule,
            "global_loss": bool(global_loss),
            "local_loss": bool(local_loss),
            "symmetric": bool(symmetric),
            "queue_size": queue_size,
            "sampling": sampling,
            "dictionary_dtype": dictionary_dtype,
            "momentum": momentum,
            "seed": seed,
        }
        self._backbone_path = wrapping.backbone_path(model, backbone, required=bool(terms))
        self._saved_positions: list[int] | None = None
        self.auxiliary: Any = None
        self._schedule: Any = None
        self._step: Projection | None = None
        self._has_heads, self._view_loss = projection == "mlp", bool(view_loss)
        if not terms:
            return

        if not is_reopened:
            self._require_teachable_backbone()
        dictionary = None
        if not self._has_heads or any(source == "concept" for source, _ in terms):
            dictionary = (ConceptFeatureDictionary if self._has_heads else PooledDictionary)(
                num_concepts,
                queue_size,
                sampling,
                seed,
                storage_dtype=dictionary_dtype,
                dtype=self.dtype_policy,
                name="dictionary",
            )
        self._task_loss_tracker = keras.metrics.Mean("task_loss")
        self.auxiliary = AuxiliaryTasks(
            terms,
            dictionary,
            self._has_heads,
            {name.removesuffix("_temperature"): value for name, value in temperatures.items()},
            momentum,
            seed=None if seed is None else seed + 1,
            dtype=self.dtype_policy,
            name="auxiliary",
        )
        if schedule == "adaptive":
            self._schedule = AdaptiveSchedule(name="schedule")

    # The algorithm.

    @backend.as_train_step
    def train_step(self, data: Any) -> Logs:
        """Train on one batch: find the loss and its gradients, and update student and teacher."""
        # The adaptive schedule limits what the views teach the backbone, so that share of the
        # gradient is found apart.
        limited = [] if self._schedule is None else self._backbone_weights()

        def forward(x: Any, y: Any, sample_weight: Any, apart: Apart) -> tuple[Tensor, Any]:
            y_pred, x = self._training_outputs(self._call, x)
            if limited:
                x = {**x, "apart": apart}
            return self.compute_loss(x, y, y_pred, sample_weight, training=True), y_pred

        def update(gradients: Gradients, from_views: Gradients) -> None:
            updated = self._apply(self._join(gradients, from_views))
            if self.auxiliary is not None:
                self._update_teacher(updated)

        gradients, from_views, logs = self._backpropagate(forward, data, limited)
        self._on_each_replica(update, gradients, from_views)
        return logs

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """Return `task loss + alpha * auxiliary losses` in training, and else the task's loss."""
        if not training:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        task_loss = self._task_loss(x, y, y_pred, sample_weight)
        if not self._takes_views():
            return task_loss
        batch, student_tokens = _as_batch(x), None
        self._require_training_keys(batch)
        if self._view_loss:
            on_view, student_tokens = self._task_loss_on_view(batch, y, sample_weight)
            task_loss = (task_loss + on_view) / 2
        if self.auxiliary is None:
            return task_loss
        divisor = backend.devices.loss_divisor()
        self._task_loss_tracker.update_state(task_loss * divisor)
        return task_loss + self.alpha / divisor * self._auxiliary_loss(batch, student_tokens)

    def _auxiliary_loss(self, batch: Mapping[str, Any], student_tokens: Tensor | None) -> Tensor:
        """The sum of the mode's losses. It also writes the dictionary, the centres and the logs."""
        auxiliary, symmetric = self.auxiliary, self._options["symmetric"]

        def twice(rows: Tensor) -> Tensor:  # Both directions are one batch, if it is symmetric.
            return ops.concatenate([rows, rows]) if symmetric else rows

        first, second = batch["views"][:, 0], batch["views"][:, 1]
        if symmetric:
            first, second = ops.concatenate([first, second]), ops.concatenate([second, first])
        if self._has_heads:
            teacher_tokens = self._teacher_tokens(first)  # (B, N, C)
        else:
            teacher_tokens = twice(self._teacher_tokens(batch["image"]))
        if student_tokens is None:
            student_tokens = self._student_tokens(second, batch.get("apart"))

        targets, concepts = {"view": teacher_tokens}, None
        if (dictionary := auxiliary.dictionary) is not None:
            concepts = as_concept_ids(batch["concepts"], dictionary.num_concepts)
        step = (
            ThroughHeads(auxiliary, self._backbone())
            if self._has_heads
            else ThroughDictionary(auxiliary, twice(concepts))
        )
        if dictionary is not None:
            concept = self._draw_concept(concepts)  # (B,)
            targets["concept"] = dictionary.read(teacher_tokens, twice(concept))  # Or its own.
            dictionary.write(ops.split(teacher_tokens, 2 if symmetric else 1)[0], concept)

        compute = {"global": self.compute_global_loss, "local": self.compute_local_loss}
        self._step, losses = step, []
        try:
            for (source, scope), mean in zip(auxiliary.terms, auxiliary.loss_trackers, strict=True):
                step.source = source
                losses.append(_as_scalar(compute[scope](student_tokens, targets[source]), scope))
                mean.update_state(losses[-1])
        finally:
            self._step = None
        if isinstance(step, ThroughHeads):
            step.update_centers(targets, getattr(self, "optimizer", None))
        return sum(losses)

    def compute_global_loss(self, student_tokens: Tensor, target_tokens: Tensor) -> Tensor:
        """Return the paper's equation 1, a cross-entropy between the max-pooled tokens' logits.

        A step calls this once for each source of targets. It changes no state, so an override may
        call it any number of times. With `projection="dictionary"`, a concept's targets are all of
        its entries, and not only the one in `target_tokens`.

        Args:
            student_tokens: (B, N, C), the backbone's tokens for one view.
            target_tokens: (B, N, C), the teacher's tokens, from the dictionary or for the same
                image. They carry no gradient.
        """
        return self._projection().global_loss(student_tokens, target_tokens)

    def compute_local_loss(self, student_tokens: Tensor, target_tokens: Tensor) -> Tensor:
        """Return the paper's equation 2, a cross-entropy between each token and its nearest target.

        It is called as `compute_global_loss` is, with the same arguments.
        """
        return self._projection().local_loss(student_tokens, target_tokens)

    def _update_teacher(self, updated: Tensor) -> None:
        """`teacher = momentum * teacher + (1 - momentum) * student`, if the student `updated`."""
        teacher = self.auxiliary.teacher
        momentum = teacher.momentum
        if self._schedule is not None:
            self._schedule.count(updated)
            if momentum == PROJECTIONS["mlp"].momentum:
                momentum = self._schedule.momentum()
        rate = ops.cast(updated, "float32") * (1 - momentum)
        pairs = teacher.pairs(self.auxiliary.student_weights(self._backbone()))
        backend.move_towards([average for _, average in pairs], [x for x, _ in pairs], rate)

    # Its parts, in the order in which a step meets them.

    def _training_outputs(self, call: Any, x: Any) -> tuple[Any, Any]:
        if self._takes_views():
            x = self._through_frozen_blocks(_as_batch(x))
        return self._task_outputs(call, x)

    def _through_frozen_blocks(self, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The image and its views in one pass. The backbone takes the tokens as it does pixels."""
        image, views = batch.get("image"), batch.get("views")
        if image is None or views is None or len(image.shape) != 4:
            return batch
        backbone = wrapping.backbone_that_takes_tokens(self)
        if backbone is None or backbone is not self._backbone():
            return batch
        if tuple(views.shape[1:]) != (2, *image.shape[1:]):
            return batch
        uses_both = self.auxiliary is not None and (self._has_heads or self._options["symmetric"])
        parts = [image, views[:, 0], views[:, 1]] if uses_both else [image, views[:, 1]]
        pixels = ops.concatenate([ops.cast(part, "float32") for part in parts])
        tokens = ops.split(ops.stop_gradient(backbone._frozen_output(pixels)), len(parts))
        return {**batch, "image": tokens[0], "views": ops.stack([tokens[1], tokens[-1]], axis=1)}

    def _task_outputs(self, call: Any, x: Any) -> tuple[Any, Any]:
        if isinstance(self.task_model, backend.BaseModel):
            return self.task_model._training_outputs(call, x)
        return call(x, training=True), x

    def _task_loss(self, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        if isinstance(self.task_model, backend.BaseModel):
            return self.task_model._training_loss(self, x, y, y_pred, sample_weight)
        return super().compute_loss(x, y, y_pred, sample_weight, True)

    def _task_loss_on_view(
        self, batch: Mapping[str, Any], y: Any, sample_weight: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The loss, and the student's tokens if the auxiliary losses can share this pass."""
        x = {key: batch[key] for key in batch if key != "apart"} | {"image": batch["views"][:, 1]}
        shares = self.auxiliary is not None and not (self._has_heads or self._options["symmetric"])
        watching = wrapping.outputs_of(self._backbone()) if shares else nullcontext(list[Any]())
        with keeping_statistics(self.task_model), watching as outputs:
            y_pred, x = self._task_outputs(self._call, x)
        # A class token comes before the patches.
        tokens = as_tokens(keras.tree.flatten(outputs)[-1]) if len(outputs) == 1 else None
        return self._task_loss(x, y, y_pred, sample_weight), tokens

    def _teacher_tokens(self, images: Tensor) -> Tensor:
        backbone = self._backbone()
        with self.auxiliary.as_teacher(backbone, backbone):
            return ops.stop_gradient(as_tokens(backbone(images, training=False)))

    def _student_tokens(self, view: Tensor, apart: Apart | None) -> Tensor:
        backbone, is_papers = self._backbone(), self._has_heads and self._schedule is None
        student = partial(backbone, view, training=True)
        with nullcontext() if is_papers else keeping_statistics(backbone):
            return as_tokens(apart(student) if apart else student())

    def _draw_concept(self, ids: Tensor) -> Tensor:
        """One of each row's concepts, uniformly, or -1 where it has none: (B, M) -> (B,)."""
        luck = keras.random.uniform(
            ops.shape(ids), dtype="float32", seed=self.auxiliary.seed_generator
        )
        winner = ops.argmax(ops.where(ids >= 0, luck, -1.0), axis=1)
        return ops.take_along_axis(ids, winner[:, None], axis=1)[:, 0]

    def _projection(self) -> Projection:
        if self._step is not None:
            return self._step
        if self.auxiliary is None:
            raise InputError("this model was made with no auxiliary loss")
        if not self._has_heads:
            raise InputError(
                "with projection='dictionary' the losses need a batch's concepts, so they can be "
                "computed only inside compute_loss"
            )
        return ThroughHeads(self.auxiliary, self._backbone())

    def _join(self, gradients: Gradients, from_views: Gradients) -> Gradients:
        """The gradients for the optimizer, with what the schedule lets through of the views'."""
        if self.auxiliary is None:
            return gradients
        joined = dict(zip(map(id, self.trainable_weights), gradients, strict=True))
        if self._schedule is not None:
            keys = [id(weight) for weight in self._backbone_weights()]
            held = self._schedule.hold_down(from_views, task=[joined[key] for key in keys])
            for key, added in zip(keys, held, strict=True):
                if added is not None:
                    joined[key] = added if joined[key] is None else ops.add(joined[key], added)
        # An override may have no use for a projection head, and Keras would warn of it.
        for weight in self.auxiliary.trainable_weights:
            if joined[id(weight)] is None:
                joined[id(weight)] = ops.zeros(weight.shape, weight.dtype)
        return list(joined.values())

    # Building, predicting and saving.

    def build(self, input_shape: Shape | Mapping[str, Shape]) -> None:
        shapes = {key: (None, *shape[1:]) for key, shape in _as_batch(input_shape).items()}
        # The teacher copies the student's values, which XLA can't do while it traces a step.
        with backend.outside_trace():
            self._task_keys = wrapping.input_keys(self.task_model, _for_task(shapes))
            wrapping.build_on(self.task_model, _for_task(shapes), self._task_keys)
            if self.auxiliary is None or self.auxiliary.built:
                return
            if "image" not in shapes:
                raise InputError("the auxiliary losses train a backbone, so a batch needs 'image'")
            tokens_shape = self._teacher_tokens_shape(shapes)
            if self._saved_positions is None:
                self._require_teachable_backbone()
            self.auxiliary.build(tokens_shape)
            self.auxiliary.follow(self._backbone(), self._saved_positions)
            if "views" in shapes and self.auxiliary.dictionary is not None:
                self.auxiliary.dictionary.build(tokens_shape)

    def call(
        self, inputs: Tensor | Mapping[str, Tensor], training: bool | None = None, **options: Any
    ) -> Tensor:
        batch = _as_batch(inputs)
        dictionary = self.auxiliary and self.auxiliary.dictionary
        if "views" in batch and dictionary and not dictionary.built:
            # A model that predicted before it trained only now learns the size of the views.
            with backend.outside_trace():
                shapes = {key: tuple(batch[key].shape) for key in ("image", "views")}
                dictionary.build(self._teacher_tokens_shape(shapes))
        task_inputs = wrapping.pick(_for_task(batch), self._task_keys)
        return self.task_model(task_inputs, training=training, **options)

    export = wrapping.export_task_model

    def _own_callbacks(self) -> list[keras.callbacks.Callback]:
        if self.auxiliary is None or not self._has_heads:
            return []
        return [TeacherWatch(), *([] if self._schedule is None else [Planner(self._schedule)])]

    def _before_training(self) -> None:
        if self.auxiliary is not None and self.auxiliary.built:
            self.auxiliary.follow(self._backbone())  # More may have been unfrozen since the build.

    def _evaluation_logs(self, logs: Logs) -> Logs:
        if self.auxiliary is None:
            return logs
        unused = {metric.name for metric in (self._task_loss_tracker, *self.auxiliary.metrics)}
        return {name: value for name, value in logs.items() if name not in unused}

    def _knows_backbone(self) -> bool:
        return self._backbone_path is not None or isinstance(self.task_model, backend.BaseModel)

    def _backbone(self) -> Any:
        if self._backbone_path is None:
            return None
        return wrapping.layer_at(self.task_model, self._backbone_path)

    def _backbone_weights(self) -> list[keras.Variable]:
        """Those that train."""
        return [weight for weight in self._backbone().weights if weight.trainable]

    def _takes_views(self) -> bool:
        return self._view_loss or self.auxiliary is not None

    def _teacher_tokens_shape(self, shapes: Mapping[str, Shape]) -> Shape:
        sees_view = self._has_heads and "views" in shapes
        seen = shapes["views"][2:] if sees_view else shapes["image"][1:]
        return as_tokens(self._backbone()(keras.KerasTensor((None, *seen)))).shape

    def _require_teachable_backbone(self) -> None:
        backbone = self._backbone()
        if any(isinstance(part, TorchModuleWrapper) for part in all_layers(backbone)):
            # It reads its own parameters, so the teacher's could not stand in for them.
            raise InputError("the backbone holds a torch.nn.Module; it must be of Keras layers")
        if backbone.weights and not self._backbone_weights():
            raise InputError(
                "the backbone is wholly frozen, so the auxiliary losses could change nothing: "
                "make some blocks trainable, or use the mode 'none' (--aux none)"
            )

    def _require_training_keys(self, batch: Mapping[str, Tensor]) -> None:
        are_tokens = len(getattr(batch.get("image"), "shape", ())) == 3
        needed = {"views": ("(B, 2, H, W, 3)", 4 if are_tokens else 5)}
        if self.auxiliary is not None and self.auxiliary.dictionary is not None:
            needed["concepts"] = ("(B, M)", 2)
        for key, (shape, rank) in needed.items():
            found = tuple(batch[key].shape) if key in batch else None
            if found is None or len(found) != rank or (key == "views" and found[1] != 2):
                raise InputError(f"a training batch needs {key!r} of shape {shape}; got {found}")

    def get_config(self) -> dict[str, Any]:
        return {
            **keras.layers.Layer.get_config(self),
            **self._options,
            "alpha": self.alpha,
            "model": keras.saving.serialize_keras_object(self.task_model),
            "backbone": list(self._backbone_path or []),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model = keras.saving.deserialize_keras_object(config["model"])
        path = config["backbone"]
        backbone = wrapping.layer_at(model, path) if path or config["mode"] != "none" else None
        switches = {name: bool(config[name]) for name in _SWITCHES}  # A file may hold any value.
        config = config | switches | {"model": model, "backbone": backbone}
        return cls(**config, reopened=True)

    def get_build_config(self) -> dict[str, Any] | None:
        config = super().get_build_config()
        if config and self.auxiliary is not None:
            dictionary = self.auxiliary.dictionary
            config["teacher"] = list(self.auxiliary.teacher.positions)
            config["dictionary"] = dictionary and dictionary.get_build_config()
        return config

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._saved_positions = config.get("teacher")
        self.build(config["input_shape"])
        if config.get("dictionary") and not self.auxiliary.dictionary.built:
            self.auxiliary.dictionary.build_from_config(config["dictionary"])


def _as_scalar(loss: Any, scope: str) -> Tensor:
    """An override's result, in float32."""
    if loss is None or (shape := tuple(getattr(loss, "shape", ()))):
        found = "None" if loss is None else f"the shape {shape}"
        raise InputError(f"compute_{scope}_loss must return a scalar; got {found}")
    return ops.cast(ops.convert_to_tensor(loss), "float32")


def _for_task(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in ("views", "concepts")}


def _as_batch(inputs: Any) -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping):
        return {"image": inputs}
    if "image" not in inputs and "features" not in inputs:
        raise InputError(f"a batch needs the key 'image'; got {list(inputs)}")
    return inputs
