"""One class for each text, or pair of texts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from safetrain.config.metrics import LOSS, Metric
from safetrain.data.rows import Ints, Rows
from safetrain.data.violations import Violation
from safetrain.findings import Finding, usage_error
from safetrain.findings.text import listed
from safetrain.models.hub import HfModel
from safetrain.models.limits import Limits
from safetrain.models.spec import Head
from safetrain.scores.statistic import Statistic, mean
from safetrain.tasks.core.base import Answer, Outputs, Scored, Scores, only
from safetrain.tasks.core.batch import IGNORED, Batch
from safetrain.tasks.core.labelled import LABEL_FILES, SEQUENCE_HEAD, Labelled
from safetrain.tasks.metrics.classes import class_scores, label_doubt
from safetrain.tasks.preprocessing.class_checks import stray_labels, suspicious_classes
from safetrain.tasks.preprocessing.classes import find_classes, set_classes


class ClassOutput(NamedTuple):
    class_id: int
    probability: float
    probabilities: NDArray[Any] | None

    @classmethod
    def of(cls, probabilities: NDArray[Any], keeps_all: bool) -> "ClassOutput":
        return cls(int(probabilities.argmax()), float(probabilities.max()), probabilities if keeps_all else None)


class Classification(Labelled):
    name = "classification"
    head = Head(*SEQUENCE_HEAD, "class")
    own_settings = frozenset({"text_pair", "label", "labels", "unlabelled", *LABEL_FILES})
    reported = (LOSS, Metric("accuracy"), Metric("macro_f1"))
    label_kind = "class"
    problem_type = "single_label_classification"

    _class_weights: NDArray[np.float64] | None = None

    def normalise_labels(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        return rows, self.unlabelled(rows)

    def fit_head(self, splits: Mapping[str, Rows]) -> list[Finding]:
        declared = self.options.data.labels
        self.classes = find_classes(splits, declared, self.spec, self.head, self.tokenised)
        self.labels = self.classes.names
        set_classes(self.spec, self.labels)
        return suspicious_classes(splits, self.classes, declared is not None) if "train" in splits else []

    def encode(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        encoded, violations = self.encode_inputs(rows)
        if not self.labelled:
            return encoded, violations
        valid = self.classes.ids_for(rows)

        def class_ids(batch: pa.RecordBatch) -> pa.Array:
            # Stray labels get their own violation below, which knows more fixes than the scan's rule would.
            found = pc.index_in(batch["label"], pa.array(list(valid), batch["label"].type))
            return pa.array(list(valid.values()), pa.int64()).take(found).fill_null(IGNORED)

        encoded = encoded.with_column("labels", valid, class_ids)
        return encoded, [*violations, *stray_labels(encoded, self.classes)]

    def encode_inputs(self, rows: Rows) -> tuple[Rows, list[Violation]]:
        return super().encode(rows)

    def begin(self, rows: Rows, limits: Limits) -> None:
        asked = self.options.class_weights
        names = self.classes.names
        if asked == "balanced" and self.purpose == "train":
            sizes = self.class_sizes(rows)
            self._class_weights = sizes.sum() / (np.count_nonzero(sizes) * sizes.clip(min=1))
        elif isinstance(asked, list):
            if len(asked) != len(names):
                message = f"train.class_weights has {len(asked)} weights for {len(names)} classes"
                raise usage_error(message, f"give one for each of {listed(names)}")
            self._class_weights = np.array(asked)

    def class_sizes(self, rows: Rows) -> Ints:
        """Counts the encoded rows of each class."""
        width = len(self.classes.names)

        def count() -> Ints:
            parts = (chunk["labels"].to_numpy() for chunk in rows.chunks("labels"))
            return sum((np.bincount(each[each >= 0], minlength=width) for each in parts), np.zeros(width, np.int64))

        return rows.remembered(("class sizes", width), count)

    def row_factors(self, arrays: Mapping[str, NDArray[Any]], rows: Rows, indices: Ints) -> NDArray[np.float32]:
        factors = super().row_factors(arrays, rows, indices)
        if self._class_weights is None:
            return factors
        return np.asarray(factors * self._class_weights[arrays["labels"].clip(0)], np.float32)

    def score(self, model: HfModel, batch: Batch, rows: Rows, in_lockstep: bool) -> Scored:
        sums, output = self.forward(model, batch)
        probabilities = output.logits.float().softmax(-1).cpu().numpy()
        keeps = self.keeps_probabilities or probabilities.shape[1] == 2
        outputs = [ClassOutput.of(each, keeps) for each in probabilities]
        return Scored(sums, outputs, self.row_sums(output, batch))

    def true_and_predicted(self, rows: Rows, outputs: Outputs) -> tuple[list[int], Ints, Ints]:
        """Returns the indices of the rows that have a label, and their true and predicted classes."""
        labels = rows.values("labels")
        indices = [index for index in outputs if labels[index] != IGNORED]
        return indices, labels[indices], np.array([outputs[index].class_id for index in indices], np.int64)

    def score_split(self, rows: Rows, outputs: Outputs, loss: Statistic) -> Scores:
        indices, true, predicted = self.true_and_predicted(rows, outputs)
        return class_scores(indices, true, predicted, len(self.classes.names)) if indices else {}

    def trivial_rules(self, rows: Rows, outputs: Outputs, train: Rows) -> dict[str, Scores]:
        """Its loss is that of the classes' shares, with half a row added to each."""
        indices, true, _ = self.true_and_predicted(rows, outputs)
        sizes = self.class_sizes(train) + 0.5
        scores = class_scores(indices, true, np.full(len(true), sizes.argmax()), len(sizes))
        return {"majority class": {"loss": mean(indices, -np.log(sizes / sizes.sum())[true], "positive"), **scores}}

    def trivial_prediction(self, train: Rows) -> str:
        return self.classes.names[self.class_sizes(train).argmax()]

    def prediction(self, rows: Rows, outputs: Outputs) -> dict[str, Any]:
        output = only(outputs)
        names = self.classes.names
        answer = {"prediction": names[output.class_id], "score": output.probability}
        for name, threshold in self.thresholds.items():  # There are two classes, and one threshold.
            positive = names.index(name)
            chosen = positive if output.probabilities[positive] > threshold else 1 - positive
            answer = {"prediction": names[chosen], "score": float(output.probabilities[chosen])}
        if self.keeps_probabilities:
            answer["scores"] = dict(zip(names, output.probabilities.tolist(), strict=True))
        return answer

    def prediction_and_reference(self, rows: Rows, outputs: Outputs) -> tuple[Any, Any] | None:
        label = rows.record(min(outputs), ["labels"])["labels"]
        return None if label == IGNORED else (self.classes.names[only(outputs).class_id], self.classes.names[label])

    def doubt(self, rows: Rows, outputs: Outputs) -> Answer | None:
        """For `audit`: the label, the class that is likeliest, and how likely the label is wrong."""
        label = rows.record(min(outputs), ["labels"])["labels"]
        if label == IGNORED:
            return None
        output = only(outputs)
        names = self.classes.names
        return Answer(names[label], names[output.class_id], label_doubt(output.probabilities, label))

    def answers(self, rows: Rows, outputs: Outputs) -> Answer | None:
        class_id, score, _ = only(outputs)
        label = rows.record(min(outputs), ["labels"])["labels"]
        if label == IGNORED:
            return None
        expected = self.classes.names[label]
        given = self.classes.names[class_id]
        error = score * (expected != given)
        return Answer(expected, f"{given} ({score:.0%})", error, frozenset([(expected, 0)]), frozenset([(given, 0)]))
