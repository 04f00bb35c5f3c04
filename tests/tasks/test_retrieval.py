"""Embedding models and rerankers."""

import shlex
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers as hf
from sklearn.metrics import ndcg_score

from safetrain.tasks.metrics.ranking import ranking_scores
from safetrain.tasks.retrieval.losses import in_batch_negatives
from tests.support import jobs, models, rows
from tests.support.first_step import ONE_STEP, assert_same_step

PAIRS = jobs.queries(8)
TRIPLETS = [row | {"negative": f"w{40 + i} w{i}"} for i, row in enumerate(PAIRS)]
SCORED = [{"sentence1": row["query"], "sentence2": row["positive"], "score": i % 3 / 2} for i, row in enumerate(PAIRS)]
SHORT = ("train.max_steps=2", "train.lr=1e-2", "checks.dry_run=false")
pytestmark = pytest.mark.slow


def data_of(made):
    return f"data={rows.write_jsonl(Path('rows.jsonl'), made)}"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    config = models.bert_config(initializer_range=0.2)
    return models.save(tmp_path_factory.mktemp("encoder"), hf.BertModel, config, models.tokenizer())


@pytest.mark.parametrize(
    ("made", "settings"),
    [
        (PAIRS, []),
        (TRIPLETS, ["train.micro_batch_tokens=40"]),
        (PAIRS, ["embedding.dims=[16,4]", "train.micro_batch_tokens=40"]),
        (SCORED, ["task=embedding", "train.micro_batch_tokens=40"]),
    ],
)
def test_the_step_matches_sentence_transformers(safetrain, encoder, made, settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    model = SentenceTransformer(str(encoder), device="cpu").train()
    loss = losses.CoSENTLoss(model) if made is SCORED else losses.MultipleNegativesRankingLoss(model)
    loss = losses.MatryoshkaLoss(model, loss, [16, 4]) if "embedding.dims=[16,4]" in settings else loss
    texts = [model.preprocess([row[name] for row in made]) for name in made[0] if name != "score"]

    outcome = safetrain(f"model={encoder}", data_of(made), *settings, *ONE_STEP)

    assert_same_step(outcome, model[0].auto_model, loss(texts, torch.tensor([row.get("score", 0) for row in made])))


def test_both_passes_draw_the_same_dropout(safetrain, encoder, monkeypatch):
    from safetrain.tasks.embedding import Embedding

    job = [f"model={encoder}", data_of(PAIRS), *models.DROPOUT, *ONE_STEP]
    direct = safetrain(*job).expect(0)
    monkeypatch.setattr(Embedding, "couples_in_batch", False)

    torch.testing.assert_close(safetrain(*job).expect(0).weights, direct.weights, atol=1e-4, rtol=0)


def test_a_positive_is_no_negative_for_its_own_query():
    vectors = torch.ones(4, 2, 3)
    # Rows 0 and 1 share a query, and rows 1 and 2 a positive.
    keys = torch.tensor([[10, 20], [10, 21], [11, 21], [12, 22]])

    assert in_batch_negatives(vectors, keys, 20).exp().tolist() == pytest.approx([2, 2, 3, 4])


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_pooling_and_prompts_are_the_models_own_and_the_export_gives_our_vectors(safetrain, encoder, adapter):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    parts = [Transformer(str(encoder)), Pooling(16, "cls")]
    SentenceTransformer(modules=parts, prompts={"query": "w50 ", "document": "w51 "}).save("own")

    outcome = safetrain("model=own", data_of(PAIRS), f"adapter={adapter}", *SHORT).expect(0)
    predicted = safetrain("predict", f"model={outcome.model}", "data=rows.jsonl").expect(0).predictions

    served = SentenceTransformer(str(outcome.model)).encode_query([row["query"] for row in PAIRS])
    np.testing.assert_allclose([line["prediction"] for line in predicted], served, atol=1e-5)
    assert outcome.config["embedding"]["pooling"] == "cls"
    assert [side.split()[1] for side in outcome.report["example"].split(" | ")] == ["w50", "w51"]


def test_a_layer_that_cannot_be_trained_is_refused(safetrain, encoder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    SentenceTransformer(modules=[Transformer(str(encoder)), Pooling(16), Dense(16, 8)]).save("dense")

    assert "has Dense" in safetrain("prepare", "model=dense", data_of(PAIRS)).refused("task-mismatch")["message"]


def test_a_prefix_that_only_the_card_states_is_asked_for(safetrain):
    model = models.save(Path("card"), hf.BertModel, models.bert_config(), models.tokenizer())
    (model / "README.md").write_text('Each text should start with "query: " or "passage: ".')
    job = ["prepare", f"model={model}", data_of(PAIRS)]

    fix = safetrain(*job).expect(0).finding("prefix-unset")["fix"]

    fixed = safetrain(*job, *shlex.split(fix.partition(", or")[0])).expect(0)
    assert (fixed.codes, fixed.config["embedding"]["document_prefix"]) == ([], "passage: ")


def test_positives_on_both_sides_of_the_split_are_told(safetrain, encoder):
    made = [row | {"positive": f"w{i % 20} w3"} for i, row in enumerate(jobs.queries(55))]
    job = ["prepare", f"model={encoder}", data_of(made)]

    outcome = safetrain(*job).expect(0)

    assert safetrain(*job, *outcome.pasted("split-leak")).expect(0).codes == []


@pytest.mark.parametrize("spread", [0.2, 1e-4])
def test_vectors_that_are_all_alike_are_told(safetrain, spread):
    model = hf.BertModel(models.bert_config(initializer_range=0.2))
    model.encoder.layer[0].output.LayerNorm.weight.data.fill_(spread)
    model.encoder.layer[0].output.LayerNorm.bias.data.fill_(0.01)
    model.save_pretrained("flat")
    models.tokenizer().save_pretrained("flat")
    job = ["model=flat", data_of(jobs.queries(12)), "data.validation=rows.jsonl", "train.max_steps=20", "eval.every=20"]

    outcome = safetrain(*job, "train.lr=1e-6", "checks.dry_run=false").expect(0)

    assert ("predictions-collapsed" in outcome.codes) == (spread < 0.1)


def test_lists_of_documents_lose_none(prepared, encoder):
    made = [{"query": "w1", "pos": ["w2", "w3"], "neg": ["w4", "w5", "w6"]}, {"query": "w7", "pos": ["w8"], "neg": []}]

    task, encoded = prepared(f"model={encoder}", data_of(made))

    decode = task.spec.tokenizer.decode
    texts = [
        [decode(ids[1:-1]) for ids in encoded.record(i, task.sequences(encoded)).values()] for i in range(len(encoded))
    ]
    assert texts == [["w1", "w2", "w4"], ["w1", "w3", "w5"], ["w1", "w2", "w6"], ["w7", "w8", "w8"]]


def test_rankings_are_scored_as_scikit_learn_does_and_ties_gain_nothing():
    rng = np.random.default_rng(0)
    scores, gains = rng.random((6, 30)), rng.integers(0, 9, (6, 30)) // 7 * rng.random((6, 30))

    assert ranking_scores(zip(range(6), scores, gains, strict=True))["ndcg_at_10"].value == pytest.approx(
        ndcg_score(gains, scores, k=10)
    )
    tied = ranking_scores([(0, np.zeros(4), np.array([1, 0, 0, 0]))])
    assert [tied[name].value for name in ("mrr_at_10", "recall_at_1", "recall_at_10")] == [0.25, 0, 1]


def test_a_reranker_keeps_its_head_and_matches_sentence_transformers(safetrain, cross_encoder):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

    made = [{"query": row["query"], "passage": row["positive"], "label": i % 2} for i, row in enumerate(PAIRS)]
    texts = [[row[name] for row in made] for name in ("query", "passage")]
    model = CrossEncoder(str(cross_encoder), device="cpu").train()

    outcome = safetrain(f"model={cross_encoder}", data_of(made), *ONE_STEP)

    assert_same_step(outcome, model.model, BinaryCrossEntropyLoss(model)(texts, torch.arange(8.0) % 2))
    predicted = safetrain("predict", f"model={outcome.model}", "data=rows.jsonl").expect(0).predictions
    served = CrossEncoder(str(outcome.model)).predict(list(zip(*texts, strict=True)))
    assert [line["score"] for line in predicted] == pytest.approx(served.tolist(), abs=1e-5)


def test_a_mined_negative_is_never_a_positive_nor_nearly_one(safetrain, prepared, cross_encoder):
    shared = " ".join(models.WORDS[10:34])
    documents = [shared, f"{shared} w9", "w10 w40", "w11 w41", "w12 w42", "w13 w43"]
    made = [{"query": "w10 w11" if i in (0, 2) else f"w{50 + i}", "positive": each} for i, each in enumerate(documents)]
    job = [f"model={cross_encoder}", data_of(made), "reranking.negatives=2", "data.validation_fraction=0"]

    task, encoded = prepared(*job)

    first = [encoded.record(index, ["input_ids", "labels"]) for index in range(3)]
    texts = [task.spec.tokenizer.decode(each["input_ids"]).split("</s>")[1].strip() for each in first]
    assert [each["labels"].item() for each in first] == [1, 0, 0]
    assert texts[1] == "w11 w41"
    assert texts[2] in ("w12 w42", "w13 w43")
    assert safetrain("prepare", *job).expect(0).finding("false-negatives")["examples"][0]["line"] == 1


@pytest.mark.parametrize("change", [{"negative": PAIRS[2]["positive"]}, {"positive": ""}, {"positive": [1]}])
def test_a_bad_query_is_named(safetrain, cross_encoder, change):
    made = [*TRIPLETS[:2], TRIPLETS[2] | change, *TRIPLETS[3:]]

    finding = safetrain("prepare", f"model={cross_encoder}", data_of(made)).refused("malformed-row")

    assert [each["line"] for each in finding["examples"]] == [3]


def test_a_row_that_a_mixture_draws_twice_counts_twice_in_any_number_of_passes(safetrain, encoder):
    rows.write_jsonl(Path("few.jsonl"), jobs.queries(10)[8:])
    rows.write_jsonl(Path("many.jsonl"), PAIRS)
    job = [f"model={encoder}", "data=[many.jsonl,few.jsonl]", "data.weights=[1,1]", *ONE_STEP]

    whole, parts = safetrain(*job).expect(0), safetrain(*job, "train.micro_batch_tokens=40").expect(0)

    torch.testing.assert_close(parts.weights, whole.weights, atol=1e-4, rtol=0)


def test_a_column_that_may_score_the_pairs_is_asked_about(safetrain, encoder):
    made = [
        {"question1": row["query"], "question2": row["positive"], "is_duplicate": i % 2} for i, row in enumerate(PAIRS)
    ]
    job = ["prepare", f"model={encoder}", "task=embedding", data_of(made)]

    assert safetrain(*job).pasted("missing-column") == ["data.label=is_duplicate"]
    safetrain(*job, "data.label=is_duplicate").expect(0)


def test_class_ids_are_not_taken_for_similarities(safetrain, encoder):
    pairs = datasets.Dataset.from_list([{"premise": "w1", "hypothesis": f"w{i}", "label": i % 2} for i in range(8)])
    pairs.cast_column("label", datasets.ClassLabel(names=["entailment", "contradiction"])).to_parquet("nli.parquet")

    outcome = safetrain("prepare", f"model={encoder}", "task=embedding", "data=nli.parquet")

    assert "entailment" in outcome.refused("missing-column")["why"]


def test_a_positive_that_stands_in_several_triplets_is_ranked_once(prepared, cross_encoder):
    task, encoded = prepared(f"model={cross_encoder}", data_of([PAIRS[0] | {"negative": f"w{i}"} for i in range(3)]))

    perfect = {index: encoded.record(index, ["labels"])["labels"].item() for index in range(len(encoded))}

    assert {each.value for each in task.score_split(encoded, perfect, 0).values()} == {1}


def test_steps_of_one_pair_are_refused(safetrain, encoder):
    job = ["prepare", f"model={encoder}", data_of(PAIRS), "train.batch_size=1"]

    safetrain(*job, *safetrain(*job).expect(3).pasted("no-gradient")).expect(0)
