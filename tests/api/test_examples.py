import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("frozen_backbone_bad_token_id", r"token-id-out-of-range.*\n  train row 137   input_ids has 503"),
        ("translation_row_too_long", r"sequence-too-long.*\n  train row 37 .* the limit is 512"),
        ("longformer_position_overflow", r"(?s)limit is 768.*pad_token_id \+ 1 = 258.*max_position_embeddings=1282"),
        ("next_sentence_bad_token_type", r"token-type-out-of-range.*\n  train row 137 .*\n.*token_type_embeddings"),
        ("data_parallel_stop_iteration", r"(?s)replica-has-no-parameters.*safetrain.DataParallel"),
        ("guard", r"label-out-of-range.*32 rows.*\n  train row 1 "),
    ],
)
def test_an_example_shows_its_finding_and_then_trains(name, said, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))

    output = capsys.readouterr().out
    assert re.search(said, output), output
    assert output.count("error[") == 1
    assert re.search(r"trained; loss \d", output)
