import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("case_a_frozen_backbone", r"token-id-out-of-range.*\n  train row 137   input_ids has 503"),
        ("case_b_translation", r"sequence-too-long.*\n  train row 37 .* the limit is 512"),
        ("case_c_longformer_on_bytes", r"(?s)limit is 768.*pad_token_id \+ 1 = 258.*max_position_embeddings=1282"),
        ("case_d_next_sentence", r"token-type-out-of-range.*\n  train row 137 .*\n.*token_type_embeddings"),
        ("case_e_data_parallel", r"(?s)replica-has-no-parameters.*safetrain.DataParallel"),
        ("guard", r"label-out-of-range.*32 rows.*\n  train row 1 "),
    ],
)
def test_an_example_shows_its_finding_and_then_trains(name, said, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))

    output = capsys.readouterr().out
    assert re.search(said, output), output
    assert output.count("error[") == 1
    assert re.search(r"trained; loss \d", output)
