import copy

import pytest
import torch
import transformers as hf

from safetrain.strategies.embeddings import SparseLookups, untied_embeddings
from tests.support import models, rows
from tests.support.reference import padded


def test_a_tied_or_frozen_table_is_left_to_ddp():
    model = hf.BertForMaskedLM(models.bert_config())
    model.bert.embeddings.token_type_embeddings.requires_grad_(False)

    assert [id(each) for each in untied_embeddings(model)] == [id(model.bert.embeddings.position_embeddings.weight)]


@pytest.mark.parametrize("auto_class", [hf.AutoModelForMaskedLM, hf.AutoModelForTokenClassification])
def test_sparse_lookups_give_the_dense_gradient_step_after_step(auto_class):
    plain = auto_class.from_config(models.bert_config(num_labels=models.VOCAB)).eval()
    model = copy.deepcopy(plain)
    weight = model.get_input_embeddings().weight
    SparseLookups(model, weight)

    for step in range(2):
        for each in (plain, model):
            each.zero_grad()
            for micro_batch in range(2):
                each(**padded(rows.masked(3, seed=2 * step + micro_batch))).loss.backward()

        assert model.get_input_embeddings().sparse
        torch.testing.assert_close(weight.grad, plain.get_input_embeddings().weight.grad)
