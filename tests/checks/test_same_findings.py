"""The command, `check` and `guard` name the same code and row for every planted fault that sits in a row."""

import json
from pathlib import Path

import pytest
import transformers as hf

import safetrain as package
from benchmarks.planted import PLANTED, trainer_of
from tests.support import rows

# The command takes transformers models only, and this one is a bare nn.Module.
IN_A_ROW = [name for name, each in PLANTED.items() if each.row is not None and name != "another_input_beyond_its_table"]
TASKS = {"a_multilabel_value_of_2": "multilabel", "a_label_that_is_nan": "regression"}


def codes_and_rows(findings):
    return [(each["code"], each["examples"][0]["split"], each["examples"][0]["row"]) for each in findings]


def serious(report):
    return [each for each in report["findings"] if each["severity"] != "note"]


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_A_ROW)
def test_all_three_name_the_same_code_and_row(safetrain, name):
    trainer = trainer_of(PLANTED[name], True, "trainer")
    splits = {"train": trainer.train_dataset} | ({"validation": trainer.eval_dataset} if trainer.eval_dataset else {})
    tokenizer = trainer.processing_class or trainer.data_collator.tokenizer
    trainer.model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    files = {split: rows.write_jsonl(Path(f"{split}.jsonl"), data) for split, data in splits.items()}
    command = ["model=model", f"data={files['train']}", f"task={TASKS.get(name, 'auto')}"]
    command += [f"data.validation={files['validation']}" if len(files) > 1 else "data.validation_fraction=0"]
    if isinstance(trainer.model, hf.BertForSequenceClassification | hf.RobertaForSequenceClassification):
        # The command would otherwise size the head to the labels that it finds.
        command.append(f"model.config.num_labels={trainer.model.config.num_labels}")

    by_command = safetrain("prepare", *command).report
    by_check = package.check(trainer.model, splits, tokenizer, trainer.data_collator).to_dict()
    trainer.args.max_steps = 1
    try:
        package.guard(trainer).train()
    except package.SafetrainError:
        assert PLANTED[name].stops

    expected = [(PLANTED[name].code, list(splits)[-1], PLANTED[name].row)]
    assert codes_and_rows(serious(by_check)) == expected
    assert codes_and_rows(serious(trainer.safetrain_report.to_dict())) == expected
    assert codes_and_rows(serious(by_command)) == expected, json.dumps(serious(by_command), indent=1)
