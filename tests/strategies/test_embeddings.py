import transformers as hf

from safetrain.strategies.embeddings import untied_embeddings
from tests.support import models


def test_a_tied_or_frozen_table_is_left_to_ddp():
    model = hf.BertForMaskedLM(models.bert_config())
    model.bert.embeddings.token_type_embeddings.requires_grad_(False)

    assert [id(each) for each in untied_embeddings(model)] == [id(model.bert.embeddings.position_embeddings.weight)]
