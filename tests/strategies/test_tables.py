import transformers as hf

from safetrain.strategies.tables import lookup_tables
from tests.support import models


def test_a_tied_or_frozen_table_is_left_to_ddp():
    model = hf.BertForMaskedLM(models.bert_config())
    model.bert.embeddings.token_type_embeddings.requires_grad_(False)

    assert [id(each) for each in lookup_tables(model)] == [id(model.bert.embeddings.position_embeddings.weight)]
