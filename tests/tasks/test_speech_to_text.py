"""Speech recognition, with a decoder and by CTC."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers as hf

from safetrain.tasks.media.transcripts import error_rates
from tests.support import jobs, rows

pytestmark = pytest.mark.slow


def data_of(made):
    return f"data={rows.write_csv(Path('clips.csv'), made)}"


@pytest.mark.parametrize(("settings", "task"), [([], "transcribe"), (["data.target_lang=en"], "translate")])
def test_labels_begin_as_generation_does_and_have_no_start_token(safetrain, whisper, settings, task):
    job = [
        f"model={whisper}",
        data_of(jobs.transcribed(4)),
        "data.validation_fraction=0",
        "train.max_steps=1",
        *settings,
    ]

    assert "data.source_lang=" in safetrain(*job).refused("language-code")["fix"]
    outcome = safetrain(*job, "data.source_lang=de").expect(0)

    assert outcome.report["example"] == f"⟦<|de|><|{task}|><|notimestamps|> HIGH ANN</s>⟧"
    generation = hf.GenerationConfig.from_pretrained(outcome.model)
    assert (generation.language, generation.task) == ("de", task)


@pytest.mark.parametrize(
    ("model", "change", "code", "detail"),
    [
        ("whisper", {"transcription": "A" * 29}, "sequence-too-long", "has 34 tokens"),
        ("whisper", {"audio": "long.wav"}, "sequence-too-long", "lasts 1.5 s"),
        ("whisper", {"transcription": "<s><|en|>HI"}, "duplicate-bos", "has <s><|en|>"),
        ("whisper", {"audio": "gone.wav"}, "unreadable-media", "does not exist"),
        ("ctc", {"transcription": "A" * 20}, "sequence-too-long", "needs 39 frames"),
        ("ctc", {"transcription": "ANN 7"}, "tokenizer-mismatch", "has 7"),
    ],
)
def test_a_bad_clip_is_named_and_its_fix_works(safetrain, request, model, change, code, detail):
    soundfile.write("long.wav", np.zeros(24000), 16000)
    made = jobs.transcribed(12)
    made[2] |= change
    job = [
        "prepare",
        f"model={request.getfixturevalue(model)}",
        data_of(made),
        *["data.source_lang=en"] * (model != "ctc"),
    ]

    outcome = safetrain(*job)

    [example] = outcome.refused(code)["examples"]
    assert example["line"] == 4
    assert detail in example["detail"]
    safetrain(*job, *outcome.pasted(code)).expect(0)


def test_a_transcript_takes_the_case_and_punctuation_of_the_vocabulary(safetrain, ctc):
    made = [row | {"transcription": "Hello, Ann-Bo\u2019l!"} for row in jobs.transcribed(3)]

    outcome = safetrain("prepare", f"model={ctc}", data_of(made), "data.validation_fraction=0").expect(0)

    assert outcome.report["example"] == "⟦HELLO ANN BO'L⟧"
    assert outcome.finding("reading-assumed")["count"] == 3


def test_the_pipeline_writes_what_predict_does(safetrain, ctc):
    made = jobs.transcribed(4)
    trained = safetrain(f"model={ctc}", data_of(made), "train.max_steps=1").expect(0)

    predicted = safetrain("predict", f"model={trained.model}", "data=clips.csv").expect(0).predictions

    served = hf.pipeline("automatic-speech-recognition", str(trained.model))
    texts = [served(soundfile.read(row["audio"], dtype="float32")[0])["text"] for row in made]
    assert [line["prediction"] for line in predicted] == texts


def test_error_rates_leave_case_and_punctuation_out():
    rates = error_rates([0, 1], ["ONE TWO", "SIX TEN"], ["One-two.", "sex ten"])

    assert {name: rate.value for name, rate in rates.items()} == {"wer": 1 / 4, "cer": 1 / 14}


@pytest.mark.parametrize("model", ["whisper", "ctc"])
def test_two_sources_of_clips_are_mixed(safetrain, request, model):
    made = jobs.transcribed(6)
    files = [rows.write_csv(Path(f"{half}.csv"), made[half::2]) for half in (0, 1)]
    job = [f"model={request.getfixturevalue(model)}", *["data.source_lang=en"] * (model != "ctc"), "train.max_steps=1"]

    outcome = safetrain(*job, f"data=[{files[0]},{files[1]}]", "data.validation_fraction=0").expect(0)

    assert outcome.report["splits"]["train"]["rows"] == 6


def test_transcripts_beside_classes_are_not_passed_over_without_a_word(safetrain, ctc):
    job = [
        "prepare",
        f"model={ctc}",
        data_of([row | {"category": "ab"[i % 2]} for i, row in enumerate(jobs.transcribed(8))]),
    ]

    outcome = safetrain(*job).expect(0)

    assert safetrain(*job, *outcome.pasted("unused-column")).expect(0).report["task"] == "speech_to_text"


def test_capitals_that_the_decoder_would_have_to_learn_anew_are_told(safetrain, whisper):
    tokenizer = hf.AutoTokenizer.from_pretrained(whisper)
    tokenizer.add_tokens(["high", "low"])
    tokenizer.save_pretrained("words")
    made = [row | {"transcription": "HIGH LOW"} for row in jobs.transcribed(3)]
    job = ["prepare", f"model={whisper}", "model.tokenizer=words", "model.resize_embeddings=true", data_of(made)]
    job += ["data.source_lang=en", "data.validation_fraction=0"]

    fixed = safetrain(*job, *safetrain(*job).expect(0).pasted("suspicious-labels")).expect(0)

    assert "high low" in fixed.report["example"]
    assert "suspicious-labels" not in fixed.codes
